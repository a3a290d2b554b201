"""Finds the tensors of one part of a model in its checkpoint, and reads none of them."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from expertd.weights.experts import ExpertLayer
from expertd.weights.regions import Region, StoredMatrix
from expertd.weights.tensor_index import TensorIndex
from expertd_kernels import Host


class Projection(NamedTuple):
    """Matrices that read the same input, to be multiplied as one."""

    parts: tuple[StoredMatrix, ...]
    # A gate is not, and is held in a plain format: it is small, and rounding would change which experts win.
    quantizable: bool = True

    @classmethod
    def of(cls, *parts: StoredMatrix, quantizable: bool = True) -> Self:
        return cls(parts, quantizable)

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]


@dataclass
class FoundTensors:
    """One part's, by the names that its code knows them by."""

    vectors: dict[str, Region | Host] = field(default_factory=dict)  # stored, or constant
    matrices: dict[str, Projection] = field(default_factory=dict)
    experts: ExpertLayer | None = None
    tables: dict[str, list[StoredMatrix]] = field(default_factory=dict)  # shards of rows that stay on disk
    integers: dict[str, list[int]] = field(default_factory=dict)


class Finder:
    """The names in the checkpoint follow `prefix`. The methods that take a `key` add to `found`."""

    def __init__(self, index: TensorIndex, prefix: str, hidden_size: int) -> None:
        self.index, self.prefix, self.hidden_size = index, prefix, hidden_size
        self.found = FoundTensors()

    def has(self, name: str) -> bool:
        return self.prefix + name in self.index

    def first(self, *names: str, ending: str = ".weight") -> str:
        """The first that the checkpoint has, or else the first."""
        return next((name for name in names if self.has(name + ending)), names[0])

    def region(self, name: str, *shape: int) -> Region:
        return self.index.region(self.prefix + name, *shape)

    def matrix(self, name: str, *shape: int) -> StoredMatrix:
        return self.index.matrix(self.prefix + name, *shape)

    def linear(self, module: str, outputs: int, inputs: int = 0, *, bias: bool = False) -> StoredMatrix:
        """By default it reads the hidden state."""
        stored = self.matrix(f"{module}.weight", outputs, inputs or self.hidden_size)
        return stored._replace(bias=self.region(f"{module}.bias", outputs)) if bias else stored

    def add_projection(self, key: str, *parts: StoredMatrix, quantizable: bool = True) -> None:
        self.found.matrices[key] = Projection(parts, quantizable)

    def add_vector(self, key: str, name: str, *shape: int) -> None:
        self.found.vectors[key] = self.region(name, *shape)

    def add_constant(self, key: str, *shape: int, value: float = 1.0) -> None:
        self.found.vectors[key] = np.full(shape, value, np.float32)

    def add_norm(self, key: str, module: str, size: int = 0) -> None:
        self.add_vector(key, f"{module}.weight", size or self.hidden_size)

    def add_group_norm(self, key: str, module: str, groups: int, size: int) -> None:
        """Each group of `size` columns is normalised on its own, and has its own weights."""
        self.add_norm(key, module, groups * size)
        self.add_constant(f"{key}_group", size)
