"""Loads the weights that the router holds: everything but the experts."""

import numpy as np

from expertd.models.checkpoint import Checkpoint, Region
from expertd.models.tensors import Projection
from expertd_kernels import Format, Kernels, Matrix, Norm, Weight
from expertd_kernels.memory import reserve


class DenseLoader:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, norm_eps: float) -> None:
        self._checkpoint, self._kernels, self._eps = checkpoint, kernels, norm_eps

    def norm(self, region: Region) -> Norm:
        return Norm(self._kernels.upload(self._checkpoint.read_floats(region)), self._eps)

    def matrix(self, projection: Projection) -> Matrix:
        parts, biases = projection
        floats = self._checkpoint.read_floats
        bias = np.concatenate([floats(part) for part in biases]) if biases else None
        if any(part.format is not parts[0].format for part in parts):
            return self._kernels.matrix(
                Weight(np.concatenate([floats(part) for part in parts]), Format.FLOAT32, bias)
            )

        memory, filled = reserve(sum(part.nbytes for part in parts), huge_pages=True), 0
        for part in parts:
            self._checkpoint.read(part, memory[filled:])
            filled += part.nbytes
        values = memory.view(parts[0].format.storage).reshape(-1, parts[0].shape[1])
        return self._kernels.matrix(Weight(values, parts[0].format, bias))
