"""Finds a model's tensors by the names that transformers gives them, however they are stored."""

from dataclasses import replace
from typing import Protocol

from expertd.weights.checkpoint import Checkpoint
from expertd.weights.quantization import Quantization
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
        return name in self._checkpoint or f"{name}_blocks" in self._checkpoint

    def region(self, name: str, *shape: int) -> Region:
        return self._checkpoint.region(name, *shape)

    def is_quantized(self, name: str) -> bool:
        if name not in self._checkpoint:
            return name in self
        return bool(self._how) and self._checkpoint.describe(name).dtype == "F8_E4M3"

    def matrix(self, name: str, *shape: int) -> StoredMatrix:
        if not (self._how and self.is_quantized(name)):
            return StoredMatrix(self.region(name, *shape))
        find, (*rows, columns) = self._checkpoint.region, shape
        if self._how.format is Format.MXFP4:
            blocks = find(f"{name}_blocks", *rows, columns // 32, 16, formats={"U8": Format.MXFP4})
            values = replace(blocks, shape=(*rows, columns // 2))
            scales = find(f"{name}_scales", *rows, columns // 32, formats={"U8": Format.POWER})
        else:
            values = find(name, *shape, formats={"F8_E4M3": Format.FLOAT8})
            scales = find(f"{name}_scale_inv", *shape[:-2], *self._how.grid(*shape[-2:]))
        return StoredMatrix(values, None, replace(scales, block=self._how.block))


class ImpliedIndex:
    """Stands in for the headers of a checkpoint that is not here. Its regions have sizes, and no place."""

    def __init__(self, format: Format, quantization: Quantization | None) -> None:
        self._format, self._how = format, quantization

    def __contains__(self, name: str) -> bool:
        """Only optional tensors are asked for."""
        return False

    def region(self, name: str, *shape: int) -> Region:
        return Region(0, 0, shape, self._format)

    def is_quantized(self, name: str) -> bool:
        if not self._how:
            return False
        return ".experts." in name or (self._how.format is Format.FLOAT8 and "_proj" in name)

    def matrix(self, name: str, *shape: int) -> StoredMatrix:
        if not (self._how and self.is_quantized(name)):
            return StoredMatrix(self.region(name, *shape))
        format, block = self._how
        values = Region(0, 0, (*shape[:-1], format.row_items(shape[-1])), format)
        grid = *shape[:-2], *self._how.grid(*shape[-2:])
        return StoredMatrix(values, None, Region(0, 0, grid, format.traits.scales[0], block=block))
