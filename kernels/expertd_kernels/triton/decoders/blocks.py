"""GGUF's types whose blocks hold their own values. Each docstring lists a block's fields, in bytes."""

import numpy as np
import triton
import triton.language as tl

from expertd_kernels.triton.decoders.fields import (
    large_block,
    load_as,
    load_bytes,
    load_nibbles,
    load_word,
    regroup,
    small_blocks,
)
from expertd_kernels.triton.decoders.items import float4

_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
_IQ4_LOWER, _IQ4_UPPER = map(tl.constexpr, _IQ4_LEVELS.view("<i8").tolist())


@triton.jit
def q4_0(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, nibbles 16."""
    block = small_blocks(row, k, TYPE)
    return load_as(block, tl.float16) * (load_nibbles(block + 2, 16) - 8)


@triton.jit
def q4_1(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, minimum 2, nibbles 16."""
    block = small_blocks(row, k, TYPE)
    return load_as(block, tl.float16) * load_nibbles(block + 4, 16) + load_as(block + 2, tl.float16)


@triton.jit
def _five_bits(at: tl.tensor) -> tl.tensor:
    return (load_word(at) >> tl.arange(0, 32)[None, None, :] & 1) << 4 | load_nibbles(at + 4, 16)


@triton.jit
def q5_0(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, fifth bits 4, nibbles 16."""
    block = small_blocks(row, k, TYPE)
    return load_as(block, tl.float16) * (_five_bits(block + 2) - 16)


@triton.jit
def q5_1(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, minimum 2, fifth bits 4, nibbles 16."""
    block = small_blocks(row, k, TYPE)
    return load_as(block, tl.float16) * _five_bits(block + 4) + load_as(block + 2, tl.float16)


@triton.jit
def q8_0(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, signed values 32."""
    block = small_blocks(row, k, TYPE)
    return load_as(block, tl.float16) * load_as(block + 2 + tl.arange(0, 32)[None, None, :], tl.int8)


@triton.jit
def mxfp4(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Exponent 1, nibbles 16. The scale is halved and the values doubled, so that every scale is finite."""
    block = small_blocks(row, k, TYPE)
    exponent = load_as(block, tl.uint8)
    bits = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    return bits.to(tl.float32, bitcast=True) * (2 * float4(load_nibbles(block + 1, 16)))


@triton.jit
def _iq4_levels(nibbles: tl.tensor) -> tl.tensor:
    """The table fits two constants, so nothing is loaded."""
    return (tl.where(nibbles < 8, _IQ4_LOWER, _IQ4_UPPER) >> (nibbles & 7) * 8).to(tl.int8).to(tl.float32)


@triton.jit
def iq4_nl(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, nibbles 16."""
    block = small_blocks(row, k, TYPE)
    return load_as(block, tl.float16) * _iq4_levels(load_nibbles(block + 2, 16))


@triton.jit
def iq4_xs(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, the groups' scales' high bits 2 and low bits 4, nibbles 128."""
    block, half = large_block(row, k, TYPE)
    group = 4 * half + tl.arange(0, 4)[None, :, None]
    low = load_as(block + 4, tl.int32) >> 4 * group & 15
    high = load_as(block + 2, tl.uint16) >> 2 * group & 3
    scale = load_as(block, tl.float16) * ((low | high << 4) - 32)
    return scale * _iq4_levels(load_nibbles(block + 8 + 16 * group, 16))


@triton.jit
def _bit_pairs(at: tl.tensor) -> tl.tensor:
    """A tile's four groups share 32 bytes, and the first has the lowest two bits of each."""
    return load_bytes(at, 32) >> 2 * tl.arange(0, 4)[None, :, None] & 3


@triton.jit
def _single_bits(at: tl.tensor, half: tl.tensor) -> tl.tensor:
    """A block's eight groups share 32 bytes, and the first has the lowest bit of each."""
    return load_bytes(at, 32) >> 4 * half + tl.arange(0, 4)[None, :, None] & 1


@triton.jit
def tq2_0(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Bit pairs 64, scale 2."""
    block, half = large_block(row, k, TYPE)
    return load_as(block + 64, tl.float16) * (_bit_pairs(block + 32 * half) - 1)


@triton.jit
def q2_k(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The groups' scales and minimums 16, bit pairs 64, scale 2, the minimums' scale 2."""
    block, half = large_block(row, k, TYPE)
    both = load_as(block + 8 * half + tl.arange(0, 8)[None, :, None], tl.uint8)
    scale = load_as(block + 80, tl.float16) * (both & 15)
    minimum = load_as(block + 82, tl.float16) * (both >> 4)
    return scale * regroup(_bit_pairs(block + 16 + 32 * half), 16) - minimum


@triton.jit
def q3_k(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Third bits 32, bit pairs 64, the groups' scales' low bits 8 and high bits 4, scale 2."""
    block, half = large_block(row, k, TYPE)
    group = tl.arange(0, 8)[None, :, None]
    low = load_as(block + 96 + group, tl.uint8) >> 4 * half & 15
    high = load_word(block + 104) >> group % 4 * 8 + 4 * half + group // 4 * 2 & 3
    levels = _bit_pairs(block + 32 + 32 * half) | _single_bits(block, half) << 2
    return load_as(block + 108, tl.float16) * ((low | high << 4) - 32) * regroup(levels - 4, 16)


@triton.jit
def _tile_nibbles(at: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Two groups share 32 bytes."""
    return regroup(load_nibbles(at + 64 * half + 32 * tl.arange(0, 2)[None, :, None], 32), 32)


@triton.jit
def _six_bit_scaled(levels: tl.tensor, block: tl.tensor, half: tl.tensor) -> tl.tensor:
    """The second half's scales and minimums keep their top two bits above those of the first half."""
    shift = 8 * tl.arange(0, 4)[None, :, None]
    scales = load_as(block + 4, tl.int32) >> shift
    minimums = load_as(block + 8, tl.int32) >> shift
    later = load_as(block + 12, tl.int32) >> shift
    scale = tl.where(half == 0, scales & 63, later & 15 | scales >> 2 & 48)
    minimum = tl.where(half == 0, minimums & 63, later >> 4 & 15 | minimums >> 2 & 48)
    return load_as(block, tl.float16) * scale * levels - load_as(block + 2, tl.float16) * minimum


@triton.jit
def q4_k(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, the minimums' scale 2, the groups' scales and minimums 12, nibbles 128."""
    block, half = large_block(row, k, TYPE)
    return _six_bit_scaled(_tile_nibbles(block + 16, half), block, half)


@triton.jit
def q5_k(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The first 16 as in Q4_K, fifth bits 32, nibbles 128."""
    block, half = large_block(row, k, TYPE)
    return _six_bit_scaled(_tile_nibbles(block + 48, half) | _single_bits(block + 16, half) << 4, block, half)


@triton.jit
def q6_k(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Nibbles 128, high bit pairs 64, the groups' signed scales 16, scale 2."""
    block, half = large_block(row, k, TYPE)
    levels = regroup(load_nibbles(block + 64 * half, 64), 32) | _bit_pairs(block + 128 + 32 * half) << 4
    scales = load_as(block + 192 + 8 * half + tl.arange(0, 8)[None, :, None], tl.int8)
    return load_as(block + 208, tl.float16) * scales * regroup(levels - 32, 16)
