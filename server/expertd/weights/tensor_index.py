"""Finds a model's tensors by the names that transformers gives them, however they are stored."""

from typing import Protocol

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import FORMATS, Checkpoint
from expertd.weights.quantization import Quantization
from expertd.weights.quantization.matrices import MatrixFinder, packed_name
from expertd.weights.quantization.schemes import Scheme, column_multiple, grid
from expertd.weights.regions import Region, StoredMatrix
from expertd_kernels import Format


class TensorIndex(Protocol):
    def __contains__(self, name: str) -> bool:
        """A quantised matrix answers to the name that it would have if it were plain."""

    def region(self, name: str, *shape: int) -> Region:
        """A tensor in a plain format."""

    def matrix(self, name: str, *shape: int) -> StoredMatrix:
        """A matrix `[out, in]` or a stack of them, in any format, and without its bias."""

    def is_quantized(self, name: str) -> bool: ...


class SafetensorsIndex:
    def __init__(self, checkpoint: Checkpoint, quantization: Quantization | None) -> None:
        self._checkpoint, self._how = checkpoint, quantization

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint or bool(packed_name(self._checkpoint, name))

    def region(self, name: str, *shape: int) -> Region:
        return self._checkpoint.region(name, *shape)

    def is_quantized(self, name: str) -> bool:
        if name not in self._checkpoint:
            return name in self
        return bool(self._how) and self._checkpoint.describe(name).dtype not in FORMATS

    def matrix(self, name: str, *shape: int) -> StoredMatrix:
        if not self.is_quantized(name):
            return StoredMatrix(self.region(name, *shape))
        if not self._how:
            packed = packed_name(self._checkpoint, name)
            raise ExpertdError(f"{packed} is quantised, but config.json has no quantization_config")
        return MatrixFinder(self._checkpoint, self._how, name, shape).find()


class ImpliedIndex:
    """Stands in for the headers of a checkpoint that is not here. Its regions have sizes, and no place."""

    def __init__(self, format: Format, quantization: Quantization | None) -> None:
        self._format, self._how = format, quantization

    def __contains__(self, name: str) -> bool:
        """Only optional tensors are asked for. Quantising tools store experts one by one."""
        return bool(self._how) and ".experts.0." in name

    def region(self, name: str, *shape: int) -> Region:
        return Region(0, 0, shape, self._format)

    def is_quantized(self, name: str) -> bool:
        return self._scheme(name) is not None

    def matrix(self, name: str, *shape: int) -> StoredMatrix:
        scheme, (*stack, rows, columns) = self._scheme(name), shape
        if not scheme or columns % column_multiple(scheme.format):
            return StoredMatrix(self.region(name, *shape))
        format, block = scheme.format, scheme.block
        sides = *stack, *grid(block, rows, columns)
        return StoredMatrix(
            Region(0, 0, (*stack, rows, format.row_items(columns)), format),
            scales=Region(0, 0, sides, scheme.scales or self._format, block=block),
            zeros=Region(0, 0, sides, Format.UINT8, block=block) if scheme.zeros else None,
            global_scale=Region(0, 0, (*stack, 1), Format.FLOAT32) if format is Format.NVFP4 else None,
        )

    def _scheme(self, name: str) -> Scheme | None:
        return self._how.scheme_of(name.removesuffix(".weight")) if self._how else None
