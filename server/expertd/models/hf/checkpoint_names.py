"""Translates between a checkpoint's names for its tensors and those of transformers' model."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from transformers import core_model_loading as loading

from expertd.models.hf.meta_model import MetaModel


class TensorOrigin(NamedTuple):
    """The stored tensors that one of the model's is made of."""

    groups: list[list[str]]  # those that match each of its converter's patterns
    operations: list[Any]  # that converter's

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group]


class CheckpointNames:
    def __init__(self, meta: MetaModel) -> None:
        self._meta, self._transforms = meta, meta.transforms()
        self.state: dict[str, Any] = meta.model.state_dict()

    def origins(self, stored: Iterable[str]) -> dict[str, TensorOrigin]:
        """By the model's names. A tensor that the model lacks is under the name that it would have."""
        renamings, converters = _by_kind(self._transforms)
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        prefix, state = self._meta.model.base_model_prefix, self.state
        found: defaultdict[str, dict[str | None, list[str]]] = defaultdict(dict)
        for name in sorted(stored, key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
            if target not in state and name in state:
                target, pattern = name, None
            found[target].setdefault(pattern, []).append(name)

        def origin(groups: dict[str | None, list[str]]) -> TensorOrigin:
            if not (converter := by_pattern.get(next(iter(groups)))):
                return TensorOrigin([groups[None]], [])
            return TensorOrigin(
                [groups[one] for one in converter.source_patterns if one in groups], converter.operations
            )

        return {target: origin(groups) for target, groups in found.items()}

    def published(self, target: str) -> str:
        """The name that transformers saves a tensor under, or the first of several."""
        name: str = loading.rename_source_key(target, *self._reversed, reverse=True)[0]
        # Kimi K2.5's text layers come back under a name that only its vision tower has.
        return target if "layers." in target and "layers." not in name else name.replace("*", "0")

    @cached_property
    def _reversed(self) -> tuple[list[Any], list[Any]]:
        """Only a text model that is part of a larger one has that one's prefix."""
        keeps_prefix = self._meta.has_text_config
        used = (one for one in self._transforms if keeps_prefix or not isinstance(one, loading.PrefixChange))
        return _by_kind([one.reverse_transform() for one in used][::-1])


def _by_kind(transforms: list[Any]) -> tuple[list[Any], list[Any]]:
    return (
        [one for one in transforms if isinstance(one, loading.WeightRenaming)],
        [one for one in transforms if isinstance(one, loading.WeightConverter)],
    )
