"""Loads the weights that the router holds, which is all but the routed experts, and says what they take."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from expertd.models.finder import Projection
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.disk_table import DiskTable
from expertd.weights.regions import Region, StoredMatrix
from expertd_kernels import PLAIN, Format, Host, Kernels, Matrix, Weight, integers
from expertd_kernels.memory import reserve
from expertd_kernels.native import repacked

_WIDENED_ROWS = 512


class PartRun(NamedTuple):
    """Neighbouring parts of a projection that are held as one matrix."""

    format: Format
    parts: list[StoredMatrix]

    @property
    def shape(self) -> tuple[int, int]:
        """In stored items."""
        return sum(part.shape[0] for part in self.parts), self.format.row_items(self.parts[0].shape[1])

    @property
    def has_bias(self) -> bool:
        return any(part.bias for part in self.parts)

    @property
    def matrix(self) -> StoredMatrix:
        """Its shape and format in memory, with no place in the checkpoint."""
        if self.format.traits.scales:
            return self.parts[0]
        columns = self.parts[0].shape[1] if self.format.bits else 0
        return StoredMatrix(Region(0, 0, self.shape, self.format, columns=columns))

    @property
    def nbytes(self) -> int:
        rows, items = self.shape
        apart = self.parts[0][2:] if self.format.traits.scales else ()
        values = rows * (items * self.format.storage.itemsize + 4 * self.has_bias)
        return values + sum(region.nbytes for region in apart if region)


class DenseFormats(NamedTuple):
    """Decides each dense matrix's format in memory. The memory plan and the loader both ask it."""

    decoded: Format  # for a quantised matrix that has to be plain
    int8: bool = False  # whether large matrices are quantised as they load

    def runs(self, projection: Projection) -> list[PartRun]:
        runs: list[PartRun] = []
        for part in projection.parts:
            format = self._held(projection, part)
            if runs and runs[-1].format is format and not format.traits.scales:
                runs[-1].parts.append(part)
            else:
                runs.append(PartRun(format, [part]))
        return runs

    def nbytes(self, tensor: Region | Host | Projection) -> int:
        """Vectors and biases are held in float32."""
        if not isinstance(tensor, Projection):
            return 4 * math.prod(tensor.shape)
        return sum(run.nbytes for run in self.runs(tensor))

    def _held(self, projection: Projection, part: StoredMatrix) -> Format:
        stored = part.values.format
        if projection.quantizable:
            return Format.INT8 if self.int8 else stored
        return stored if stored in PLAIN else self.decoded


class DenseLoader:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, formats: DenseFormats) -> None:
        self._checkpoint, self.kernels, self._formats = checkpoint, kernels, formats

    def floats(self, vector: Region | Host) -> Host:
        return self._checkpoint.read_floats(vector) if isinstance(vector, Region) else vector

    def table(self, shards: list[StoredMatrix]) -> DiskTable:
        return DiskTable(self._checkpoint, shards)

    def matrix(self, projection: Projection) -> Matrix:
        runs = self._formats.runs(projection)
        return self.kernels.matrix(*(repacked(self.kernels, self._load(run)) for run in runs))

    def weight(self, projection: Projection) -> Weight:
        """Loads a single matrix on the host."""
        (run,) = self._formats.runs(projection)
        return self._load(run)

    def _load(self, run: PartRun) -> Weight:
        format, parts = run
        if format.traits.scales:
            return parts[0].bind(self._read, self._checkpoint.read)
        values, rows = _reserved(run.shape, format), [part.shape[0] for part in parts]
        for part, target in zip(parts, np.split(values, np.cumsum(rows)[:-1]), strict=True):
            self._fill(target, format, part)
        weight = Weight(values, format, columns=parts[0].shape[1] if format.bits else 0)
        if not run.has_bias:
            return weight
        biases = [
            self._checkpoint.read_floats(part.bias) if part.bias else np.zeros(count, np.float32)
            for part, count in zip(parts, rows, strict=True)
        ]
        return replace(weight, bias=np.concatenate(biases))

    def _fill(self, target: Host, format: Format, part: StoredMatrix) -> None:
        if part.values.format is format:
            self._checkpoint.read(part.values, target.reshape(-1).view(np.uint8))
            return
        stored = part.bind(self._read, self._checkpoint.read)
        if not format.bits:
            target[:] = format.narrow(stored.widened())
            return
        for first in range(0, len(target), _WIDENED_ROWS):
            some = slice(first, first + _WIDENED_ROWS)
            target[some] = integers.quantise(stored.format.widen(stored.values[some]), format.bits)

    def _read(self, region: Region) -> Host:
        return self._checkpoint.read(region, reserve(region.nbytes, huge_pages=True))


def _reserved(shape: tuple[int, int], format: Format) -> Host:
    memory = reserve(math.prod(shape) * format.storage.itemsize, huge_pages=True)
    return memory.view(format.storage).reshape(shape)
