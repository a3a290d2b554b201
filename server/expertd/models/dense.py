"""Loads the weights that the router holds, which is all but the routed experts, and says what they take."""

import math
from typing import NamedTuple

import numpy as np

from expertd.models.tensor_map import Projection, StoredMatrix
from expertd.weights.checkpoint import Checkpoint, Region
from expertd_kernels import Array, Format, Host, Kernels, Matrix, Norm, Scaling, Weight, integers
from expertd_kernels.memory import reserve

_WIDENED_ROWS = 512


class DenseFormats(NamedTuple):
    """Decides each dense matrix's format in memory. The memory plan and the loader both ask it."""

    decoded: Format  # for matrices that the checkpoint has quantised
    int8: bool = False  # whether large matrices are quantised as they load

    def plain(self, projection: Projection) -> Format:
        formats = {self.decoded if part.scales else part.values.format for part in projection.parts}
        return formats.pop() if len(formats) == 1 else Format.FLOAT32

    def is_int8(self, projection: Projection) -> bool:
        return self.int8 and projection.quantizable

    def nbytes(self, tensor: Region | Projection) -> int:
        """Vectors and biases are held in float32."""
        if isinstance(tensor, Region):
            return 4 * math.prod(tensor.shape)
        rows, columns = tensor.shape
        row = (
            integers.row_bytes(8, columns)
            if self.is_int8(tensor)
            else columns * self.plain(tensor).storage.itemsize
        )
        return rows * (row + 4 if any(part.bias for part in tensor.parts) else row)


class DenseLoader:
    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, formats: DenseFormats, norm_eps: float
    ) -> None:
        self._checkpoint, self.kernels, self._formats, self._eps = checkpoint, kernels, formats, norm_eps

    def vector(self, region: Region) -> Array:
        return self.kernels.upload(self._checkpoint.read_floats(region))

    def norm(self, region: Region, eps: float | None = None) -> Norm:
        return Norm(self.vector(region), eps or self._eps)

    def matrix(self, projection: Projection) -> Matrix:
        return self.kernels.matrix(self.weight(projection))

    def weight(self, projection: Projection) -> Weight:
        """Loads it on the host."""
        weight = self._plain(projection)
        if not self._formats.is_int8(projection):
            return weight
        rows, columns = weight.shape
        stored = reserve(rows * integers.row_bytes(8, columns), huge_pages=True).reshape(rows, -1)
        for first in range(0, rows, _WIDENED_ROWS):
            some = slice(first, first + _WIDENED_ROWS)
            stored[some] = integers.quantise(weight.format.widen(weight.values[some]), 8)
        return Weight(stored, Format.INT8, weight.bias, columns=columns)

    def _plain(self, projection: Projection) -> Weight:
        parts, format = projection.parts, self._formats.plain(projection)
        memory = reserve(math.prod(projection.shape) * format.storage.itemsize, huge_pages=True)
        values = memory.view(format.storage).reshape(projection.shape)
        rows = [part.values.shape[0] for part in parts]
        for part, target in zip(parts, np.split(values, np.cumsum(rows)[:-1]), strict=True):
            if part.values.format is format:
                self._checkpoint.read(part.values, target.reshape(-1).view(np.uint8))
            else:
                target[:] = format.narrow(self._widened(part))
        if not any(part.bias for part in parts):
            return Weight(values, format)
        biases = [
            self._checkpoint.read_floats(part.bias) if part.bias else np.zeros(count, np.float32)
            for part, count in zip(parts, rows, strict=True)
        ]
        return Weight(values, format, np.concatenate(biases))

    def _widened(self, part: StoredMatrix) -> Host:
        scales = part.scales
        scaling = Scaling(self._checkpoint.read_floats(scales), scales.block) if scales else None
        return Weight(self._checkpoint.read(part.values), part.values.format, None, scaling).widened()
