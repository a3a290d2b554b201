"""Loads the weights that the router holds: everything but the routed experts."""

import numpy as np

from expertd.models.tensor_map import Projection, StoredMatrix
from expertd.weights.checkpoint import Checkpoint, Region
from expertd_kernels import Array, Format, Host, Kernels, Matrix, Norm, Scaling, Weight, integers
from expertd_kernels.memory import reserve

_WIDENED_ROWS = 512


class DenseLoader:
    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, norm_eps: float, format: Format, int8: bool
    ) -> None:
        """Matrices that the checkpoint has quantised are decoded to `format`."""
        self._int8 = int8
        self._checkpoint, self.kernels, self._eps, self._format = checkpoint, kernels, norm_eps, format

    def vector(self, region: Region) -> Array:
        return self.kernels.upload(self._checkpoint.read_floats(region))

    def norm(self, region: Region, eps: float | None = None) -> Norm:
        return Norm(self.vector(region), eps or self._eps)

    def matrix(self, projection: Projection) -> Matrix:
        return self.kernels.matrix(self.large(projection))

    def gate(self, projection: Projection) -> Matrix:
        """Never quantised: it is small, and rounding would change which experts win."""
        return self.kernels.matrix(self.weight(projection))

    def large(self, projection: Projection) -> Weight:
        weight = self.weight(projection)
        if not self._int8:
            return weight
        rows, columns = weight.shape
        stored = reserve(rows * integers.row_bytes(8, columns), huge_pages=True).reshape(rows, -1)
        for first in range(0, rows, _WIDENED_ROWS):
            some = slice(first, first + _WIDENED_ROWS)
            stored[some] = integers.quantise(weight.format.widen(weight.values[some]), 8)
        return Weight(stored, Format.INT8, weight.bias, columns=columns)

    def weight(self, projection: Projection) -> Weight:
        """On the host."""
        formats = {self._format if part.scales else part.values.format for part in projection}
        format = formats.pop() if len(formats) == 1 else Format.FLOAT32
        rows, columns = [part.values.shape[0] for part in projection], projection[0].values.shape[1]
        memory = reserve(sum(rows) * columns * format.storage.itemsize, huge_pages=True)
        values = memory.view(format.storage).reshape(-1, columns)
        for part, target in zip(projection, np.split(values, np.cumsum(rows)[:-1]), strict=True):
            if part.values.format is format:
                self._checkpoint.read(part.values, target.reshape(-1).view(np.uint8))
            else:
                target[:] = format.narrow(self._widened(part))
        if not any(part.bias for part in projection):
            return Weight(values, format)
        floats = self._checkpoint.read_floats
        biases = [
            floats(part.bias) if part.bias else np.zeros(part.values.shape[0], np.float32)
            for part in projection
        ]
        return Weight(values, format, np.concatenate(biases))

    def _widened(self, part: StoredMatrix) -> Host:
        scales = part.scales
        scaling = Scaling(self._checkpoint.read_floats(scales), scales.block) if scales else None
        return Weight(self._checkpoint.read(part.values), part.values.format, None, scaling).widened()
