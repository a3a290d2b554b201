"""Decodes tiles of quantised matrices by shifts, so that no chip needs those types."""

import triton
import triton.language as tl


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def float8_tile(
    entry: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """float32 `[DEPTH, columns]`, from input k on. `entry` has the matrix's addresses."""
    matrix = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.uint8)), 16)
    inputs = k + tl.arange(0, DEPTH)[:, None]
    stored = matrix + columns[None, :].to(tl.int64) * WIDTH + inputs
    bits = (tl.load(stored) if WIDTH % DEPTH == 0 else tl.load(stored, inputs < WIDTH, other=0)).to(tl.int32)
    scales = tl.load(entry + 2).to(tl.pointer_type(tl.float32))
    scales += columns[None, :] // BLOCK_ROWS * ((WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS)
    if BLOCK_COLUMNS % DEPTH == 0:
        scale = tl.load(scales + k // BLOCK_COLUMNS)
    else:
        scale = tl.load(scales + inputs // BLOCK_COLUMNS, inputs < WIDTH, other=0.0)
    return _as_half(bits << 8 & 0x8000 | bits << 7 & 0x3F80) * (256 * scale)


@triton.jit
def mxfp4_tile(
    entry: tl.tensor, columns: tl.tensor, k: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """The same, in blocks of 32 inputs."""
    matrix = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.uint8)), 16)
    rows, pairs = columns[:, None].to(tl.int64), k // 2 + tl.arange(0, DEPTH // 2)[None, :]
    both = tl.load(matrix + rows * (WIDTH // 2) + pairs, pairs < WIDTH // 2, other=0).to(tl.int32)
    scales = tl.load(entry + 2).to(tl.pointer_type(tl.uint8)) + rows * (WIDTH // 32)
    powers = tl.load(scales + pairs // 16, pairs < WIDTH // 2, other=0).to(tl.int32)
    scale = (powers << 23).to(tl.float32, bitcast=True)
    low = _as_half(both << 12 & 0x8000 | both << 9 & 0x0E00) * 16384 * scale
    high = _as_half(both << 8 & 0x8000 | both << 5 & 0x0E00) * 16384 * scale
    return tl.trans(tl.interleave(low, high))


@triton.jit
def integer_tile(
    matrix: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """The same for the bytes of an int8 or int4 matrix, laid out as `integers.py` says."""
    VALUES: tl.constexpr = (WIDTH * BITS + 511) // 512 * 64
    rows = matrix + columns[None, :].to(tl.int64) * (VALUES + (WIDTH + 511) // 512 * 32)
    inputs = k + tl.arange(0, DEPTH)[:, None]
    if BITS == 8:
        levels = tl.load(rows + inputs, inputs < WIDTH, other=0).to(tl.int8, bitcast=True).to(tl.int32)
    else:
        both = tl.load(rows + inputs // 128 * 64 + inputs % 64, inputs < WIDTH, other=0).to(tl.int32)
        levels = (both >> inputs % 128 // 64 * 4 & 15) - 8
    scales = (rows + VALUES).to(tl.pointer_type(tl.uint16)) + inputs // 512 * 16 + inputs % 64 // 4
    bits = tl.load(scales, inputs < WIDTH, other=0).to(tl.int32)
    return levels.to(tl.float32) * (bits << 16).to(tl.float32, bitcast=True)
