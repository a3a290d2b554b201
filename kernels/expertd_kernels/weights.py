"""Weights, in the format that the checkpoint stores."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from expertd_kernels import integers

Host: TypeAlias = NDArray[Any]


class Format(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    # For experts only, and with scales.
    FLOAT8 = "float8_e4m3fn"
    MXFP4 = "mxfp4"  # two values a byte, the low half first
    POWER = "float8_e8m0fnu"  # MXFP4's scales
    # Our own, with their scales in each row. INT4 is for experts only.
    INT8 = "int8"
    INT4 = "int4"

    @property
    def bits(self) -> int:
        """Those of an integer format's values; otherwise 0."""
        return {Format.INT8: 8, Format.INT4: 4}.get(self, 0)

    @property
    def storage(self) -> np.dtype[Any]:
        """The NumPy type that holds these bits."""
        return np.dtype("uint16" if self is Format.BFLOAT16 else self.value if self in PLAIN else "uint8")

    @property
    def packing(self) -> int:
        """The values in one stored item."""
        return 2 if self is Format.MXFP4 else 1

    def widen(self, values: Host) -> Host:
        """A float32 copy of stored values."""
        if self is Format.BFLOAT16:
            return (values.astype(np.uint32) << 16).view(np.float32)
        if self is Format.FLOAT8:  # its bits are a float16's, but for the exponent's bias
            bits = values.astype(np.uint16)
            return (bits << 8 & 0x8000 | bits << 7 & 0x3F80).view(np.float16).astype(np.float32) * 256
        if self is Format.MXFP4:
            return np.asarray(_FP4[np.stack([values & 15, values >> 4], -1).reshape(*values.shape[:-1], -1)])
        if self is Format.POWER:
            return np.asarray(np.ldexp(np.float32(1), values.astype(np.int32) - 127))
        return values.astype(np.float32)

    def narrow(self, values: Host) -> Host:
        """float32 values in this plain format, rounded to the nearest."""
        if self is not Format.BFLOAT16:
            return values.astype(self.storage)
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


PLAIN = Format.FLOAT32, Format.FLOAT16, Format.BFLOAT16
_FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)


class Scaling(NamedTuple):
    """A factor for each block of a matrix: float32 for FLOAT8, and POWER for MXFP4."""

    values: Any
    block: tuple[int, int]  # rows and columns; the columns are a multiple of 16


class InFile(NamedTuple):
    """An expert's matrix that is read from an open file each time it is used."""

    fd: int
    offset: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Weight:
    """A projection: `values[out, in]` of type `format.storage`, and a float32 `bias[out]`.

    `values` may also be `InFile` for kernels with `host_weights`, and either may be a device tensor
    for the others.
    """

    values: Any
    format: Format
    bias: Host | None = None
    scaling: Scaling | None = None
    columns: int = 0  # in an integer format, whose rows are padded

    @property
    def shape(self) -> tuple[int, int]:
        rows, items = self.values.shape
        return rows, self.columns or items * self.format.packing

    def widened(self) -> Host:
        """Its values in float32, from host memory."""
        if self.format.bits:
            return integers.dequantise(self.values, self.format.bits, self.columns)
        values = self.format.widen(self.values)
        if self.scaling:
            scales, (rows, columns) = self.scaling
            scales = Format.POWER.widen(scales) if self.format is Format.MXFP4 else scales
            values *= scales.repeat(rows, 0).repeat(columns, 1)[: len(values), : values.shape[1]]
        return values

    @classmethod
    def of(cls, values: Any, bias: Any = None) -> Self:
        """From torch tensors with any strides."""
        import torch

        format = Format(str(values.dtype).removeprefix("torch."))
        stored = values.detach().cpu().contiguous().view(getattr(torch, format.storage.name))
        return cls(stored.numpy(), format, None if bias is None else bias.detach().cpu().float().numpy())
