"""Rotary position embeddings."""

from typing import Any, NamedTuple, Self

import numpy as np

from expertd.runtime.errors import NotNative
from expertd_kernels import Host

# Types that change with the sequence's length are left out: they would spoil cached keys.
_SCALED_TYPES = ("linear", "yarn", "llama3")


class Rope(NamedTuple):
    packed: bytes  # its frequencies, so that it can be hashed
    scale: float = 1.0
    lag: int = 0  # a token is rotated as if it came so many positions earlier

    @classmethod
    def of(cls, frequencies: Host, scale: float = 1.0) -> Self:
        return cls(frequencies.astype(np.float32).tobytes(), scale)

    @property
    def frequencies(self) -> Host:
        """float32 `[rotated dimensions / 2]`."""
        return np.frombuffer(self.packed, np.float32)

    def at(self, positions: Host) -> tuple[Host, Host]:
        """Cosines and sines, `[T, rotated dimensions / 2]`. Angles are rounded to float32, as in training."""
        angles = np.outer((positions - self.lag).astype(np.float32), self.frequencies).astype(np.float64)
        cos, sin = np.cos(angles) * self.scale, np.sin(angles) * self.scale
        return cos.astype(np.float32), sin.astype(np.float32)


NO_ROPE = Rope.of(np.zeros(1))  # one pair of dimensions, which never turns


def may_be_scaled(content: dict[str, Any]) -> bool:
    """Reads a raw config.json; gpt-oss has YaRN by default. transformers scales with torch."""
    return content.get("model_type") == "gpt_oss" or any(
        repr(kind) in repr(content) for kind in _SCALED_TYPES
    )


def context_of(config: Any) -> int:
    """YaRN is often added to a config with no change to its length."""
    rope, declared = getattr(config, "rope_parameters", None) or {}, int(config.max_position_embeddings)
    if rope.get("rope_type") != "yarn":
        return declared
    return max(
        declared, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", declared))
    )


def _frequencies(theta: float, dimensions: int) -> Host:
    exponents = np.arange(0, dimensions, 2, dtype=np.float32) / np.float32(dimensions)
    return 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)


def rope_of(config: Any, head_dim: int, layer_type: str | None = None) -> Rope:
    """`layer_type` is for a config that has parameters for each."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, part = parameters.get("rope_type", "default"), parameters.get("partial_rotary_factor", 1)
    if kind == "default":
        return Rope.of(
            _frequencies(parameters["rope_theta"], head_dim if layer_type else int(head_dim * part))
        )
    if kind == "proportional":  # every pair spans the head, and only the first ones turn
        frequencies = _frequencies(parameters["rope_theta"], head_dim) / parameters.get("factor", 1)
        frequencies[int(part * head_dim // 2) :] = 0
        return Rope.of(frequencies)
    if kind not in _SCALED_TYPES:
        raise NotNative(
            f"cannot serve RoPE type {kind}; "
            f"rope_type may be default, proportional, {', '.join(_SCALED_TYPES)}"
        )
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config.head_dim = head_dim  # some configs leave it None, which the functions do not expect
    scaled, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return Rope.of(scaled.numpy(), scale)
