"""A sublayer's body: its declaration, which a config is enough for, and what that loads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from expertd.models.dense import DenseLoader
from expertd.models.finder import Finder, FoundTensors
from expertd.models.moe import Experts
from expertd.models.state import BatchKey, PoolSizes, StateSizes, StepInputs
from expertd_kernels import Array, Convolution, Format, Host, Kernels, Matrix, Norm

Finish = Callable[[], object]


@dataclass(frozen=True)
class SublayerLoader:
    """Loads one sublayer's tensors by their keys. The `optional` methods give None for one that it lacks."""

    dense: DenseLoader
    found: FoundTensors
    norm_eps: float
    norm_offset: float  # added to a norm's stored weights
    residual_scale: float
    expert_layer: int  # among the layers that have experts, as workers count them

    @property
    def kernels(self) -> Kernels:
        return self.dense.kernels

    def floats(self, key: str) -> Host:
        return self.dense.floats(self.found.vectors[key])

    def vector(self, key: str) -> Array:
        return self.kernels.upload(self.floats(key))

    def optional_vector(self, key: str) -> Array | None:
        return self.vector(key) if key in self.found.vectors else None

    def norm(self, key: str, eps: float | None = None, offset: float | None = None) -> Norm:
        weight = self.floats(key) + (self.norm_offset if offset is None else offset)
        return Norm(self.kernels.upload(weight), eps or self.norm_eps)

    def optional_norm(self, key: str) -> Norm | None:
        return self.norm(key) if key in self.found.vectors else None

    def group_norm(self, key: str) -> Callable[[Array], Array]:
        kernels, unweighted, weight = self.kernels, self.norm(f"{key}_group", offset=0), self.norm(key).weight
        return lambda x: kernels.normalize(x, unweighted) * weight

    def convolution(self, key: str, dilation: int = 1) -> Convolution:
        """From torch's `[channels, 1, taps]`."""
        weight = self.kernels.upload(np.ascontiguousarray(self.floats(key)[:, 0].T))
        return Convolution(weight, self.optional_vector(f"{key}_bias"), dilation)

    def matrix(self, key: str) -> Matrix:
        return self.dense.matrix(self.found.matrices[key])

    def optional_matrix(self, key: str) -> Matrix | None:
        return self.matrix(key) if key in self.found.matrices else None


class Lookup(Protocol):
    """A table that stays on disk."""

    width: int

    def rows(self, tokens: Sequence[int], start: int, end: int) -> Host:
        """`[end - start, width]`, for those positions of a sequence."""


class SublayerBody(ABC):
    """It normalises its own input, with the tensor "norm" if it has one, since the kernels fuse that."""

    lookup: Lookup | None = None

    def new_state(self, pools: PoolSizes, format: Format) -> Any:
        return None

    @abstractmethod
    def __call__(self, x: Array, out: Array, state: Any, step: StepInputs, experts: Experts) -> Finish | None:
        """Adds its output for `x[T, D]` to `out`, which may be `x`.

        One that has submitted a call returns the rest of its work, which must then be done.
        """


class BodySpec(ABC):
    @abstractmethod
    def find(self, tensors: Finder) -> None: ...

    @abstractmethod
    def load(self, load: SublayerLoader) -> SublayerBody: ...

    @property
    @abstractmethod
    def scratch(self) -> int:
        """A bound on the floats that its arrays take for each token of a step."""

    def state_sizes(self, format: Format) -> StateSizes:
        """`format` is the model's, which sets the precision of keys and values."""
        return StateSizes()

    @property
    def batch_keys(self) -> list[BatchKey]:
        return []
