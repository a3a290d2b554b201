"""GGUF's types whose blocks hold indices into a codebook. Each docstring lists a block's fields, in bytes.

A block is 32 runs of 8 values, and four runs are a group.
"""

import triton
import triton.language as tl

from expertd_kernels.triton.decoders.fields import (
    from_half_bits,
    large_block,
    load_as,
    load_word,
    regroup,
)


@triton.jit
def _runs(row: tl.tensor, k: tl.tensor, TYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The start of a tile's block, and the places of the tile's runs in it."""
    block, half = large_block(row, k, TYPE)
    return block, 16 * half + tl.arange(0, 16)[None, :, None]


@triton.jit
def _entries(codebook: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return load_as(codebook + index * SIZE + tl.arange(0, SIZE)[None, None, :], tl.int8)


@triton.jit
def _signed(values: tl.tensor, signs: tl.tensor) -> tl.tensor:
    return tl.where(signs >> tl.arange(0, 8)[None, None, :] & 1 != 0, -values, values)


@triton.jit
def _eight_signs(seven: tl.tensor) -> tl.tensor:
    """The eighth makes the number of negative values even."""
    return seven | (0x6996 >> ((seven ^ seven >> 4) & 15) & 1) << 7


@triton.jit
def iq1_s(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, the indices' low bytes 32, and 2 for each group: their high bits, a scale and a sign."""
    block, run = _runs(row, k, TYPE)
    fields = load_as(block + 34 + run // 4 * 2, tl.uint16)
    index = load_as(block + 2 + run, tl.uint8) | (fields >> run % 4 * 3 & 7) << 8
    scale = load_as(block, tl.float16) * (2 * (fields >> 12 & 7) + 1)
    return scale * (_entries(codebook, index, 8) + tl.where(fields >> 15 == 0, 0.125, -0.125))


@triton.jit
def iq1_m(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The indices' low bytes 32, their high bits and a sign 16, and scales 8.

    Each 16 bits of the last have four scales of 3 bits, and a quarter of the block's scale.
    """
    block, run = _runs(row, k, TYPE)
    fields = load_as(block + 32 + run // 2, tl.uint8) >> run % 2 * 4
    index = load_as(block + run, tl.uint8) | (fields & 7) << 8
    first, second = load_as(block + 48, tl.int32), load_as(block + 52, tl.int32)
    bits = first >> 12 & 0xF | first >> 24 & 0xF0 | second >> 4 & 0xF00 | second >> 16 & 0xF000
    scales = tl.where(run < 16, first, second) >> run // 8 % 2 * 16 + run // 2 % 4 * 3 & 7
    scale = from_half_bits(bits) * (2 * scales + 1)
    return scale * (_entries(codebook, index, 8) + tl.where(fields & 8 == 0, 0.125, -0.125))


@triton.jit
def iq2_xxs(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, and 8 for each group: four indices, their runs' seven signs, and a scale of 4 bits."""
    block, run = _runs(row, k, TYPE)
    group = block + 2 + run // 4 * 8
    fields = load_word(group + 4)
    values = _entries(codebook, load_as(group + run % 4, tl.uint8), 8)
    scale = load_as(block, tl.float16) * (0.5 + (fields >> 28 & 15)) * 0.25
    return scale * _signed(values, _eight_signs(fields >> run % 4 * 7 & 127))


@triton.jit
def _iq2_scales(block: tl.tensor, run: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """Two runs share a nibble."""
    nibbles = load_as(block + OFFSET + run // 4, tl.uint8) >> run // 2 % 2 * 4 & 15
    return load_as(block, tl.float16) * (0.5 + nibbles) * 0.25


@triton.jit
def iq2_xs(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, 2 for each run with an index of 9 bits and seven signs, the runs' scales 8."""
    block, run = _runs(row, k, TYPE)
    fields = load_as(block + 2 + 2 * run, tl.uint16)
    values = _entries(codebook, fields & 511, 8)
    return _iq2_scales(block, run, 66) * _signed(values, _eight_signs(fields >> 9))


@triton.jit
def iq2_s(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, the indices' low bytes 32, signs 32, the indices' high bits 8, the runs' scales 8."""
    block, run = _runs(row, k, TYPE)
    high = load_as(block + 66 + run // 4, tl.uint8) >> run % 4 * 2 & 3
    values = _entries(codebook, load_as(block + 2 + run, tl.uint8) | high << 8, 8)
    return _iq2_scales(block, run, 74) * _signed(values, load_as(block + 34 + run, tl.uint8))


@triton.jit
def _half_runs(k: tl.tensor) -> tl.tensor:
    """An IQ3 entry has four values."""
    return k % 256 // 4 + tl.arange(0, 32)[None, :, None]


@triton.jit
def iq3_xxs(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, indices 64, and 4 for each group: its runs' seven signs, and a scale of 4 bits."""
    block, run = _runs(row, k, TYPE)
    fields = load_word(block + 66 + run // 4 * 4)
    values = regroup(_entries(codebook, load_as(block + 2 + _half_runs(k), tl.uint8), 4), 8)
    scale = load_as(block, tl.float16) * (0.5 + (fields >> 28 & 15)) * 0.5
    return scale * _signed(values, _eight_signs(fields >> run % 4 * 7 & 127))


@triton.jit
def iq3_s(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Scale 2, the indices' low bytes 64 and high bits 8, signs 32, the groups' scales 4."""
    block, run = _runs(row, k, TYPE)
    place = _half_runs(k)
    high = load_as(block + 66 + place // 8, tl.uint8) >> place % 8 & 1
    values = regroup(_entries(codebook, load_as(block + 2 + place, tl.uint8) | high << 8, 4), 8)
    scale = load_as(block, tl.float16) * (2 * (load_word(block + 106) >> run // 4 * 4 & 15) + 1)
    return scale * _signed(values, load_as(block + 74 + run, tl.uint8))
