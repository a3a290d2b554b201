"""The formats without blocks, whose values each decode alone. Scales are stored in these too."""

import triton
import triton.language as tl

from expertd_kernels.triton.decoders.fields import DEPTH, from_half_bits


@triton.jit
def cast(stored: tl.tensor) -> tl.tensor:
    return stored.to(tl.float32)


@triton.jit
def float8(stored: tl.tensor) -> tl.tensor:
    """Its bits are a float16's, but for the exponent's bias."""
    bits = stored.to(tl.int32)
    return from_half_bits(bits << 8 & 0x8000 | bits << 7 & 0x3F80) * 256


@triton.jit
def float4(stored: tl.tensor) -> tl.tensor:
    bits = stored.to(tl.int32)
    return from_half_bits(bits << 12 & 0x8000 | bits << 9 & 0x0E00) * 16384


@triton.jit
def power(stored: tl.tensor) -> tl.tensor:
    """The least of these powers of two is a subnormal float32."""
    return tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def _load(row: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    index = first + tl.arange(0, COUNT)[None, None, :]
    at = row.to(tl.pointer_type(TYPE.item)) + index
    is_whole: tl.constexpr = TYPE.columns % DEPTH.value == 0
    return tl.load(at) if is_whole else tl.load(at, index < TYPE.row_items, other=0)


@triton.jit
def whole(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """An item is one value."""
    return TYPE.decoder.widen(_load(row, k, DEPTH, TYPE))


@triton.jit
def paired(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """A byte is two values, the low half first."""
    both = _load(row, k // DEPTH * (DEPTH // 2), DEPTH // 2, TYPE)
    return TYPE.decoder.widen(tl.join(both & 15, both >> 4))
