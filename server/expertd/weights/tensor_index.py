"""Finds a model's tensors by the names that transformers gives them, however they are stored."""

import itertools
from dataclasses import replace
from typing import Protocol

import numpy as np

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import FORMATS, Checkpoint
from expertd.weights.quantization import Quantization
from expertd.weights.quantization.matrices import (
    MatrixFinder,
    packed_name,
    plain_name,
    stored_rows,
)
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

    def table(self, module: str, columns: int) -> list[StoredMatrix]:
        """The shards of an embedding with any number of rows, as `DiskTable` reads them."""

    def integers(self, name: str, count: int) -> list[int]: ...


class SafetensorsIndex:
    def __init__(self, checkpoint: Checkpoint, quantization: Quantization | None) -> None:
        self.checkpoint, self._how = checkpoint, quantization
        self.path = checkpoint.path

    @property
    def names(self) -> set[str]:
        """Scales and the other parts of a quantised matrix are among them, under their own."""
        return set(map(plain_name, self.checkpoint.names) if self._how else self.checkpoint.names)

    def __contains__(self, name: str) -> bool:
        return name in self.checkpoint or bool(packed_name(self.checkpoint, name))

    def region(self, name: str, *shape: int) -> Region:
        return self.checkpoint.region(name, *shape)

    def is_quantized(self, name: str) -> bool:
        if name not in self.checkpoint:
            return name in self
        return bool(self._how) and self.checkpoint.describe(name).dtype not in FORMATS

    def whole(self, name: str, columns: int) -> StoredMatrix:
        """The tensor of that name, whatever its shape. If it is quantised, it must have so many columns."""
        if not (self._how and self.is_quantized(name)):
            return StoredMatrix(self.checkpoint.whole(name))
        rows = stored_rows(self.checkpoint, self._how, name)
        return self.matrix(name, *rows, columns)

    def matrix(self, name: str, *shape: int) -> StoredMatrix:
        if not self.is_quantized(name):
            return StoredMatrix(self.region(name, *shape))
        if not self._how:
            packed = packed_name(self.checkpoint, name)
            raise ExpertdError(f"{packed} is quantised, but config.json has no quantization_config")
        return MatrixFinder(self.checkpoint, self._how, name, shape).find()

    def table(self, module: str, columns: int) -> list[StoredMatrix]:
        """A table in FP8 has one scale, whatever the config says of the other tensors."""
        checkpoint, numbered = self.checkpoint, (f"{module}.shard_{n}.weight" for n in itertools.count())
        names = list(itertools.takewhile(checkpoint.__contains__, numbered)) or [f"{module}.weight"]
        dtype, scale = checkpoint.describe(names[0]).dtype, None
        if dtype == "F8_E4M3":
            scale = replace(checkpoint.whole(f"{module}.weight_scale"), shape=(1,))
        elif dtype not in FORMATS:
            raise ExpertdError(
                f"cannot serve {names[0]} in {dtype}; a table may be in 16 or 32 bits, or in FP8"
            )
        formats = {dtype: FORMATS.get(dtype, Format.FLOAT8)}
        shapes = ((*checkpoint.describe(name).shape[:1], columns) for name in names)
        regions = (
            checkpoint.region(name, *shape, formats=formats)
            for name, shape in zip(names, shapes, strict=True)
        )
        return [StoredMatrix(region, global_scale=scale) for region in regions]

    def integers(self, name: str, count: int) -> list[int]:
        entry = self.checkpoint.describe(name)
        if (entry.dtype, entry.shape, entry.nbytes) != ("I64", (count,), 8 * count):
            raise ExpertdError(f"{name} must be {count} integers of 64 bits")
        stored = self.checkpoint.read(Region(entry.file, entry.offset, (entry.nbytes,), Format.UINT8))
        return list(map(int, stored.view(np.int64)))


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

    def table(self, module: str, columns: int) -> list[StoredMatrix]:
        """It takes no memory, so two rows stand for all."""
        return [StoredMatrix(self.region(module, 2, columns))]

    def integers(self, name: str, count: int) -> list[int]:
        return [1] * count

    def _scheme(self, name: str) -> Scheme | None:
        return self._how.scheme_of(name.removesuffix(".weight")) if self._how else None
