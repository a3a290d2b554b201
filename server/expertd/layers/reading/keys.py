"""The tensors under one prefix, with their shapes checked as they are taken."""

import itertools
from collections.abc import Mapping

import numpy as np

from expertd.layers.reading.stored import BFLOAT16
from expertd.runtime.errors import ExpertdError
from expertd_kernels import Host


class Keys:
    def __init__(self, tensors: Mapping[str, Host], prefix: str) -> None:
        self.tensors, self.prefix = tensors, prefix

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def under(self, name: str) -> "Keys":
        return Keys(self.tensors, self.prefix + name)

    def take(self, name: str, *shape: int | None) -> Host:
        """None in `shape` stands for any size."""
        values = self.any_shape(name)
        if values.ndim != len(shape) or any(
            size not in (None, own) for size, own in zip(shape, values.shape, strict=True)
        ):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.error(
                name, f"has shape {list(values.shape)}, but the rest of its layer implies [{expected}]"
            )
        return values

    def any_shape(self, name: str) -> Host:
        if name not in self:
            raise self.error(name, "is missing from the checkpoint, or of a type that cannot be served")
        values = self.tensors[self.prefix + name]
        if not values.size or not (values.dtype.kind == "f" or values.dtype == BFLOAT16):
            raise self.error(name, f"holds {values.size} of {values.dtype}, and not floating-point weights")
        return values

    def optional(self, name: str, *shape: int | None) -> Host | None:
        return self.take(name, *shape) if name in self else None

    def stacked(self, pattern: str, count: int, *shape: int | None) -> Host:
        """`[count, *shape]`, from tensors whose names have their index at `{}`."""
        first = self.take(pattern.format(0), *shape)
        if pattern.format(count) in self:
            raise self.error(pattern.format(count), f"is one too many: the gate has {count} experts")
        parts = [self.take(pattern.format(index), *first.shape) for index in range(count)]
        if any(part.dtype != first.dtype for part in parts):
            raise self.error(pattern.format("*"), "have different types")
        return np.stack(parts)

    def count(self, *patterns: str) -> int:
        """How many indices from 0 fit one of the patterns."""
        return next(
            n for n in itertools.count() if not any(pattern.format(n) in self for pattern in patterns)
        )

    def error(self, name: str, problem: str) -> ExpertdError:
        return ExpertdError(f"{self.prefix}{name} {problem}")
