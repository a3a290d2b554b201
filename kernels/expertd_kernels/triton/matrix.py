"""A matrix on the device, in its stored format, and how a kernel reads a tile of it.

A kernel gets a matrix as a `MatrixType`, which it is compiled for, and an entry: its parts' addresses.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.decoders import DECODERS, DEPTH, TileDecoder
from expertd_kernels.triton.float8 import multiply_float8
from expertd_kernels.triton.tiles import Decoding
from expertd_kernels.weights import PLAIN, Encoding, Format, Weight

# The places in an entry, in the order of `DeviceMatrix`'s fields. An absent part's address is 0.
_VALUES, _BIAS, _SCALES, _ZEROS, _GLOBAL_SCALE, _CODEBOOK, ENTRY = map(tl.constexpr, range(7))


class DeviceMatrix(NamedTuple):
    """The parts of a `Weight`, each row-major and aligned to 16 bytes."""

    values: Tensor
    bias: Tensor | None
    scales: Tensor | None
    zeros: Tensor | None
    global_scale: Tensor | None
    codebook: Tensor | None

    @classmethod
    def of(cls, weight: Weight, device: torch.device) -> Self:
        """Parts that are already on the device are not copied."""

        def moved(part: Any) -> Tensor:
            return (part if isinstance(part, Tensor) else torch.tensor(part)).to(device)

        def stored(part: Any, format: Format) -> Tensor:
            tensor, dtype = moved(part), gpu.DTYPES[format]
            has_numbers = tensor.is_floating_point() and dtype.is_floating_point  # rather than bits
            return gpu.packed(tensor if has_numbers else tensor.view(dtype), dtype)

        def optional(part: Any, dtype: torch.dtype) -> Tensor | None:
            return None if part is None else gpu.packed(moved(part), dtype)

        weight.check()
        scaling, scale_format = weight.scaling, weight.encoding.scales
        return cls(
            stored(weight.values, weight.format),
            optional(weight.bias, torch.float32),
            stored(scaling.values, scale_format) if scaling and scale_format else None,
            optional(weight.zeros, torch.uint8),
            optional(weight.global_scale, torch.float32),
            _codebook(weight.format, device),
        )

    def addresses(self) -> list[int]:
        return [0 if part is None else part.data_ptr() for part in self]


@cache
def _codebook(format: Format, device: torch.device) -> Tensor | None:
    entries = format.traits.codebook
    return torch.tensor(entries(), device=device) if entries else None


def _item(format: Format) -> tl.dtype:
    return getattr(tl, format.value) if format in PLAIN else tl.uint8


@dataclass(frozen=True)
class ScalesType:
    item: tl.dtype
    widen: Any
    block_rows: int
    block_columns: int
    group: int  # the neighbouring columns of a tile that always share a scale
    per_row: int
    zeros: bool
    zero: int


@dataclass(frozen=True, eq=False)  # each launch hashes it, and `matrix_type` makes only one of a kind
class MatrixType:
    """All that a kernel knows of a matrix when it is compiled."""

    plain: bool
    float8: bool  # whether tensor cores take its values as they are stored
    decoder: TileDecoder
    item: tl.dtype
    columns: int
    row_items: int
    row_bytes: int
    block_bytes: int
    scales: ScalesType | None

    @property
    def decoding(self) -> Decoding:
        return "none" if self.plain else "float8" if self.float8 else "registers"

    @property
    def cache_key(self) -> str:
        """Triton's cache on disk asks for this. It changes with the source of the decoders."""
        functions = *self.decoder, self.scales and self.scales.widen
        return " ".join([repr(self), *(function.cache_key for function in functions if function)])


def product_dtype(encodings: Sequence[Encoding]) -> torch.dtype:
    """What the inputs of these matrices are rounded to."""
    first, *others = formats = {encoding.format for encoding in encodings}
    if not formats.issubset(PLAIN):
        return torch.bfloat16
    return torch.float32 if others else gpu.DTYPES[first]


def matrix_type(encoding: Encoding, columns: int, *, float8: bool = False) -> MatrixType:
    """With `float8`, FP8 values go to the tensor cores as they are, if a row of a tile has only one scale."""
    decoded = _matrix_type(encoding, columns, float8=False)
    if float8 and encoding.format is Format.FLOAT8 and decoded.scales and decoded.scales.group == DEPTH.value:
        return _matrix_type(encoding, columns, float8=True)
    return decoded


@cache
def _matrix_type(encoding: Encoding, columns: int, *, float8: bool) -> MatrixType:
    format, scales = encoding.format, None
    if encoding.block and encoding.scales:
        height, width = encoding.block
        scales = ScalesType(
            item=_item(encoding.scales),
            widen=DECODERS[encoding.scales].widen,
            block_rows=height,
            block_columns=width,
            group=math.gcd(width, DEPTH.value) if width < columns else DEPTH.value,
            per_row=triton.cdiv(columns, width),
            zeros=encoding.zeros,
            zero=format.traits.zero,
        )
    return MatrixType(
        plain=format in PLAIN,
        float8=float8,
        decoder=DECODERS[format],
        item=_item(format),
        columns=columns,
        row_items=format.row_items(columns),
        row_bytes=format.row_items(columns) * format.storage.itemsize,
        block_bytes=format.traits.items * format.storage.itemsize,
        scales=scales,
    )


class Rows(NamedTuple):
    """Some rows of a matrix, inside a kernel. The first three point to each one's start.

    They are `[N, 1, 1]` if it is decoded, and otherwise `[N, 1]`. A reshape would hide their alignment.
    """

    stored: tl.tensor
    scales: tl.tensor
    zeros: tl.tensor
    global_scale: tl.tensor
    codebook: tl.tensor


@triton.jit
def _part(entry: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def find_rows(entry: tl.tensor, rows: tl.tensor, TYPE: tl.constexpr) -> Rows:
    """Does once what every tile of these rows needs. Parts that the type lacks are never read."""
    index = (rows[:, None] if TYPE.plain or TYPE.float8 else rows[:, None, None]).to(tl.int64)
    values = _part(entry + _VALUES, tl.uint8) + index * TYPE.row_bytes
    if TYPE.scales is None:
        found = Rows(values, values, values, tl.full((), 1, tl.float32), _part(entry + _CODEBOOK, tl.uint8))
    else:
        first = index // TYPE.scales.block_rows * TYPE.scales.per_row
        address = tl.load(entry + _GLOBAL_SCALE)
        found = Rows(
            values,
            _part(entry + _SCALES, TYPE.scales.item) + first,
            _part(entry + _ZEROS, tl.uint8) + first,
            tl.load(address.to(tl.pointer_type(tl.float32)), address != 0, other=1.0),
            _part(entry + _CODEBOOK, tl.uint8),
        )
    return found


@triton.jit
def _scaled(values: tl.tensor, rows: Rows, k: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    SCALES: tl.constexpr = TYPE.scales  # Triton 3.6 cannot pass this field as an argument
    groups = tl.arange(0, DEPTH // SCALES.group)[None, :, None]
    if DEPTH % SCALES.block_columns == 0 and SCALES.per_row * SCALES.block_columns % DEPTH.value == 0:
        index = k // DEPTH * (DEPTH // SCALES.group) + groups  # Triton sees that these are neighbours
    else:
        index = tl.minimum((k + groups * SCALES.group) // SCALES.block_columns, SCALES.per_row - 1)
    grouped = tl.reshape(values, (values.shape[0], DEPTH // SCALES.group, SCALES.group))
    if SCALES.zeros:
        grouped -= tl.load(rows.zeros + index).to(tl.float32)
    elif SCALES.zero != 0:
        grouped -= SCALES.zero
    return grouped * (SCALES.widen(tl.load(rows.scales + index)) * rows.global_scale)


@triton.jit
def decode(rows: Rows, k: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """float32 `[N, DEPTH]`, from column k on. Columns past the last hold values that mean nothing."""
    k = tl.cast(k, tl.int32)  # the interpreter counts loops in Python's integers
    values = TYPE.decoder.tile(rows.stored, k, rows.codebook, TYPE)
    if TYPE.scales is not None:
        values = _scaled(values, rows, k, TYPE)
    return tl.reshape(values, (values.shape[0], DEPTH))


@triton.jit
def load_inputs(
    starts: tl.tensor, k: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr, real: tl.tensor = None
) -> tl.tensor:
    """`[rows, COUNT]` from column k of the rows at `starts[rows, 1]`, with zeros past their end.

    Rows that are not `real[rows, 1]` are zeros too, and are not read.
    """
    inputs = tl.arange(0, COUNT)[None, :]
    at = starts + inputs + k
    if tl.constexpr(WIDTH) % COUNT != 0:
        real = inputs < WIDTH - k if real is None else real & (inputs < WIDTH - k)
    return tl.load(at) if real is None else tl.load(at, real, other=0.0)


@triton.jit
def load_tile(rows: Rows, k: tl.tensor, COUNT: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """`[N, COUNT]`, from column k on. Only a plain matrix may have any count but `DEPTH`."""
    if TYPE.plain:
        tile = load_inputs(rows.stored.to(tl.pointer_type(TYPE.item)), k, TYPE.columns, COUNT)
    else:
        tile = decode(rows, k, TYPE)
    return tile


@triton.jit
def multiply(x: tl.tensor, rows: Rows, k: tl.tensor, total: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """`total + x @ tile.T`, for the tile from column k on."""
    if TYPE.float8:
        tile = load_inputs(rows.stored.to(tl.pointer_type(tl.float8e4nv)), k, TYPE.columns, DEPTH)
        scales = TYPE.scales.widen(tl.load(rows.scales + k // TYPE.scales.block_columns)) * rows.global_scale
        total += multiply_float8(x, tile, scales)
    else:
        total = gpu.dot(x, tl.trans(gpu.rounded(load_tile(rows, k, x.shape[1], TYPE), x.dtype)), total)
    return total


@triton.jit
def load_bias(entry: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """`[1, N]`, which is zeros if the matrix has none."""
    address = tl.load(entry + _BIAS)
    at = address.to(tl.pointer_type(tl.float32)) + rows
    return tl.load(at, (rows >= 0) & (address != 0), other=0.0)[None, :]
