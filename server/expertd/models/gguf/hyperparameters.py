"""Reads the sizes and constants in a GGUF file's metadata."""

import re
from typing import Any

from expertd.models.config_checks import MAX_LAYERS
from expertd.runtime.errors import ExpertdError
from expertd.weights.field_checks import shown
from expertd.weights.gguf.header import GgufHeader

_REQUIRED = object()
# The other numbers are whole.
_REAL = re.compile(r"epsilon|scale|factor|freq_base|beta_|multiplier|softcapping")


def _is_sound(key: str, value: Any, default: Any) -> bool:
    if isinstance(default, str):
        return isinstance(value, str)
    if _REAL.search(key):
        return isinstance(value, int | float) and abs(value) < 1e30
    return isinstance(value, int) and 0 <= value <= (MAX_LAYERS if key == "block_count" else 2**32)


class Hyperparameters:
    """The keys under a file's architecture, and what its tensors add to them."""

    def __init__(self, header: GgufHeader, name: str) -> None:
        self.name, self._metadata, self._tensors = name, header.metadata, header.tensors
        self.architecture = str(header.metadata.get("general.architecture"))

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """A hybrid lists some keys for each layer, with 0 for the layers of other kinds."""
        value = self._stored(key, default)
        if isinstance(value, list):
            value = self.uniform(key, [one for one in value if one] or [0])
        if value is not default and not _is_sound(key, value, default):
            raise ExpertdError(f"{self.name} has {shown(value)} for its {key}; convert the model again")
        return value

    def uniform(self, key: str, values: list[Any]) -> Any:
        """The one value that some layers have for it."""
        if any(value != values[0] for value in values):
            raise ExpertdError(f"cannot serve {self.name}, whose {key} differs from layer to layer")
        return values[0]

    @property
    def layers(self) -> int:
        """Without those that predict ahead."""
        layers: int = self.get("block_count") - self.get("nextn_predict_layers", 0)
        if layers < 1:
            raise ExpertdError(f"the block_count and nextn_predict_layers of {self.name} leave it no layer")
        return layers

    def per_layer(self, key: str) -> list[int]:
        count = self.get("block_count")
        values = self.integers(key, count) if isinstance(self._stored(key), list) else [self.get(key)] * count
        return values[: self.layers]

    def integers(self, key: str, count: int | None = None, default: Any = _REQUIRED) -> list[int]:
        values = self._stored(key, default)
        if not isinstance(values, list) or not all(
            isinstance(value, int) and 0 <= value < 2**63 for value in values
        ):
            raise ExpertdError(f"the {key} of {self.name} is not a list of integers; convert the model again")
        if count not in (None, len(values)):
            raise ExpertdError(f"the {key} of {self.name} has {len(values)} values, and not {count}")
        return values

    def _stored(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._metadata.get(f"{self.architecture}.{key}", default)
        if value is _REQUIRED:
            raise ExpertdError(f"{self.name} has no {self.architecture}.{key} in its metadata")
        return value

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self._tensors)

    def rows(self, *endings: str) -> int:
        """Those of the first matrix with one of these names, or of each in a stack."""
        for name, entry in self._tensors.items():
            if name.endswith(endings) and len(entry.shape) > 1:
                return entry.shape[-2]
        raise ExpertdError(f"{self.name} has no tensor {endings[0]}")

    @property
    def head_dim(self) -> int:
        usual = self.get("embedding_length") // (self.get("attention.head_count") or 1)
        if not (size := int(self.get("attention.key_length", usual))):
            raise ExpertdError(f"{self.name} has attention heads of no size; convert the model again")
        return size
