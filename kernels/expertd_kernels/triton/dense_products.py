"""The kernels that read dense matrices, in any stored format."""

import triton
import triton.language as tl

from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.decoders import DEPTH as DECODED
from expertd_kernels.triton.float8 import rescaled
from expertd_kernels.triton.matrix import ENTRY, find_rows, load_bias, load_inputs, load_tile, multiply
from expertd_kernels.triton.splits import add_splits, own_split, span_of


@triton.jit
def _find_matrix(
    across: tl.tensor, HEIGHTS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The stacked matrix that has this tile, the tile's number in it, the rows above it, and its height."""
    index, top, height = across * 0, across * 0, across * 0 + HEIGHTS[0]
    for below in tl.static_range(1, len(HEIGHTS)):
        tiles = tl.cdiv(height, COLUMNS)
        if across >= tiles:
            index, across, top, height = index + 1, across - tiles, top + height, height * 0 + HEIGHTS[below]
    return index, across, top, height


@triton.jit(do_not_specialize=["out", "out_stride", "accumulate", "tokens", "splits"])
def linear_tiles(
    x: tl.tensor,
    x_stride: tl.tensor,
    head_stride: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    entries: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    scale: tl.tensor,
    accumulate: tl.tensor,
    tokens: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    splits: tl.tensor,
    TYPE: tl.constexpr,
    PRODUCT: tl.constexpr,
    HEIGHTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    MAY_SPLIT: tl.constexpr,
) -> None:
    """`out (+)= scale * (norm(x) @ weights.T + bias)`. The grid's second axis is for heads.

    A norm's factor is the same for a whole row, so it is applied to the sums, and x is read only once.
    Programs that run side by side take the same weights, and so share them in the L2 cache.
    """
    split, head, down = own_split(splits), tl.program_id(1), tl.cdiv(tokens, ROWS)
    index, across, top, height = _find_matrix(split.tile // down, HEIGHTS, COLUMNS)
    rows = (split.tile % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, real = across * COLUMNS + tl.arange(0, COLUMNS), rows < tokens
    # Spare columns repeat real ones, so the weights need a mask only in the last step along the inputs.
    entry, wrapped = entries + index * ENTRY, head * height + tl.minimum(columns, height - 1)
    xs, weights = x + rows * x_stride + head.to(tl.int64) * head_stride, find_rows(entry, wrapped, TYPE)
    y, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    begin, end = span_of(split, TYPE.columns, DEPTH)
    for k in range(begin, end, DEPTH):
        values = load_inputs(xs, k, TYPE.columns, DEPTH, real)
        if gain is not None:
            squares += tl.sum(values * values, 1, keep_dims=True)
            values *= load_inputs(gain, k, TYPE.columns, DEPTH)
        if gain is not None and tl.float16 == PRODUCT:  # before its factor, a row may not fit that range
            values, scales = rescaled(values)
            y += multiply(values.to(PRODUCT), weights, k, tl.zeros_like(y), TYPE) * scales[:, None]
        else:
            y = multiply(gpu.rounded(values, PRODUCT), weights, k, y, TYPE)
    if MAY_SPLIT:  # noqa: SIM102
        if splits > 1:
            sums, is_last = add_splits((y, squares), split, partials, counters, ROWS * (COLUMNS + 1))
            y, squares, real = sums[0], sums[1], real & is_last

    if gain is not None:
        y *= tl.rsqrt(tl.where(real, squares / TYPE.columns + eps, 1.0))
    at, stored = out + rows * out_stride + (top + head * height + columns)[None, :], real & (columns < height)
    before = tl.load(at, stored & (accumulate != 0), other=0.0)
    tl.store(at, before + scale * (y + load_bias(entry, wrapped)), stored)


@triton.jit(do_not_specialize=["tokens", "count", "height"])
def gather_rows(
    tokens: tl.tensor,
    entry: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A token outside the table, as in a padded row, gets the nearest row."""
    places, k = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * DECODED
    rows = tl.minimum(tl.maximum(tl.load(tokens + places, places < count, other=0), 0), height - 1)
    tile = load_tile(find_rows(entry, rows, TYPE), k, DECODED, TYPE).to(tl.float32)
    columns = k + tl.arange(0, DECODED)[None, :]
    real = (places < count)[:, None] & (columns < TYPE.columns)
    tl.store(out + places[:, None] * TYPE.columns + columns, tile * scale, real)
