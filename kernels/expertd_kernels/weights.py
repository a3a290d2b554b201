"""A matrix, in the format that the checkpoint stores: its values, and the parts that go with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from expertd_kernels import integers
from expertd_kernels.formats import PLAIN, Format, Host

__all__ = ["PLAIN", "WHOLE", "Encoding", "Format", "Host", "InFile", "Scaling", "Weight", "encodings_of"]

WHOLE = 1 << 30  # as a side of a block of scales: all of the matrix's rows, or all of its columns


class Scaling(NamedTuple):
    """A factor for each block of a matrix, as stored, in one of the formats that its traits allow."""

    values: Any
    block: tuple[int, int]  # rows and columns. The columns are a multiple of 16, or for integers of 32.


class InFile(NamedTuple):
    """An expert's matrix, or its scales, that is read from an open file each time it is used."""

    fd: int
    offset: int
    shape: tuple[int, ...]


class Encoding(NamedTuple):
    """All that a kernel needs to know of a matrix before it sees one, besides its shape."""

    format: Format
    block: tuple[int, int] | None = None  # that of its `Scaling`
    scales: Format | None = None
    zeros: bool = False  # whether it has zero points


@dataclass(frozen=True)
class Weight:
    """A projection: `values[out, in]` of type `format.storage`, and a float32 `bias[out]`.

    With a `scaling`, a value stands for `(value - zero) * (scale * global_scale)`.

    `values` and the scales may also be `InFile` for kernels with `host_weights`, and any part may be a
    device tensor for the others.
    """

    values: Any
    format: Format
    bias: Host | None = None
    scaling: Scaling | None = None
    columns: int = 0  # in int8 and int4, whose rows are padded
    scale_format: Format | None = None  # if it is not the first that the format allows
    zeros: Any = None  # uint8, one for each scale
    global_scale: Any = None  # float32 [1]
    repacked: bool = False  # by `CpuKernels.repack`, after which only the CPU kernels can read it

    @property
    def shape(self) -> tuple[int, int]:
        rows, items = self.values.shape
        return rows, self.columns or self.format.columns_in(items)

    @property
    def encoding(self) -> Encoding:
        if not self.scaling:
            return Encoding(self.format)
        scales = self.scale_format or next(iter(self.format.traits.scales), None)
        return Encoding(self.format, self.scaling.block, scales, self.zeros is not None)

    def check(self) -> None:
        """Raises ValueError if its parts do not fit each other. A kernel would read past their ends."""
        format, (rows, columns), encoding = self.format, self.shape, self.encoding
        if (items := self.values.shape[1]) != format.row_items(columns):
            raise ValueError(f"rows of {items} items do not hold that many columns of {format}")
        if self.bias is not None and tuple(self.bias.shape) != (rows,):
            raise ValueError("the bias must have one value for each row of the weights")
        if self.zeros is not None and not format.traits.zero:
            raise ValueError(f"{format} has no zero points")
        if not self.scaling:
            if format.traits.scales:
                raise ValueError("scales are missing")
            return
        height, width = self.scaling.block
        if encoding.scales not in format.traits.scales:
            raise ValueError("the scales do not fit the format")
        if min(height, width) < 1 or width % (32 if format.traits.zero else 16):
            raise ValueError("a block's columns must be a multiple of 16, or for integers a multiple of 32")
        grid = -(-rows // height), -(-columns // width)
        if tuple(self.scaling.values.shape) != grid:
            raise ValueError(f"the scales have the wrong shape: {rows} by {columns} weights need {grid}")
        if self.zeros is not None and tuple(self.zeros.shape) != grid:
            raise ValueError("there must be one zero point for each scale")

    def widened(self) -> Host:
        """Its values in float32, from host memory."""
        if self.repacked:
            raise ValueError("only the CPU kernels can read repacked weights")
        if self.format.bits:
            return integers.dequantise(self.values, self.format.bits, self.columns)
        values, stored = self.format.widen(self.values), self.encoding.scales
        if not (self.scaling and stored):
            return values
        scales = stored.widen(self.scaling.values)
        if self.global_scale is not None:
            scales *= self.global_scale
        blocks = np.ix_(
            *(np.arange(n) // side for n, side in zip(self.shape, self.scaling.block, strict=True))
        )
        values -= self.format.traits.zero if self.zeros is None else self.zeros[blocks]
        values *= scales[blocks]
        return values

    @classmethod
    def of(cls, values: Any, bias: Any = None) -> Self:
        """From torch tensors with any strides."""
        import torch

        format = Format(str(values.dtype).removeprefix("torch."))
        stored = values.detach().cpu().contiguous().view(getattr(torch, format.storage.name))
        return cls(stored.numpy(), format, None if bias is None else bias.detach().cpu().float().numpy())


def encodings_of(given: Format | Sequence[Encoding], block: tuple[int, int] | None) -> list[Encoding]:
    """Those of an expert's gate, up and down matrices. A format alone stands for all three."""
    if not isinstance(given, Format):
        return list(given)
    scales = given.traits.scales
    return [Encoding(given, block, scales[0]) if scales else Encoding(given)] * 3
