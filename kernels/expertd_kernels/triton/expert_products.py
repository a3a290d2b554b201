"""The two products of the grouped expert FFN. A program finds its weights through a table of addresses."""

import triton
import triton.language as tl

from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.activations import activate, apply_gate
from expertd_kernels.triton.matrix import ENTRY, find_rows, load_bias, load_inputs, multiply
from expertd_kernels.triton.pairs import UNSPECIALISED, PairSource, find_tile, rows_of
from expertd_kernels.triton.splits import add_splits, own_split, span_of

# A bucket's row of the table has an entry for each of its three matrices.
_GATE, _UP, _DOWN, _TABLE_ROW = (tl.constexpr(place * ENTRY.value) for place in range(4))


@triton.jit(do_not_specialize=[*UNSPECIALISED, "splits", "keep_tally"])
def experts_up(
    x: tl.tensor,
    x_stride: tl.tensor,
    hidden: tl.tensor,
    tally: tl.tensor,
    keep_tally: tl.tensor,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CLAMP: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ids: tl.tensor,
    rows: tl.tensor,
    owned: tl.tensor,
    order: tl.tensor,
    kind: tl.tensor,
    total: tl.tensor,
    top_k: tl.tensor,
    table: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    splits: tl.tensor,
    GRID: tl.constexpr,
) -> None:
    """`hidden = activation(gate x) * up x`, for each kept pair. Rows of `x` are gathered as they are read."""
    source, split = PairSource(ids, rows, owned, order, kind, total, top_k), own_split(splits)
    tile, across = find_tile(
        source, split.tile, tl.num_programs(0) // splits, GRID.experts, GRID.rows, GRID.across
    )
    if (tile.bucket == 0) | (tile.bucket > GRID.experts):
        return
    real = (tile.pairs >= 0)[:, None]
    if (keep_tally != 0) & (across == 0) & (split.number == 0):
        tl.atomic_add(tally + 2 * tile.bucket, tile.opens_bucket.to(tl.int64), sem="relaxed")
        tl.atomic_add(tally + 2 * tile.bucket + 1, tl.sum((tile.pairs >= 0).to(tl.int64)), sem="relaxed")

    # Spare columns repeat real ones, so the weights need a mask only in the last step along the inputs.
    columns = across * GRID.columns + tl.arange(0, GRID.columns)
    entries, wrapped = table + tile.bucket * _TABLE_ROW, columns % GRID.outputs
    xs = x + rows_of(source, tile.pairs).to(tl.int64)[:, None] * x_stride
    ups = find_rows(entries + _UP, wrapped, UP)
    up = tl.full((GRID.rows, GRID.columns), 0, tl.float32)
    if GATE is not None:
        gates = find_rows(entries + _GATE, wrapped, GATE)
        gate = tl.full((GRID.rows, GRID.columns), 0, tl.float32)
    begin, end = span_of(split, UP.columns, GRID.depth)
    for k in range(begin, end, GRID.depth):
        values = gpu.rounded(load_inputs(xs, k, UP.columns, GRID.depth, real), hidden.dtype.element_ty)
        up = multiply(values, ups, k, up, UP)
        if GATE is not None:
            gate = multiply(values, gates, k, gate, GATE)
    sums = (up,) if GATE is None else (up, gate)
    if GRID.may_split:  # noqa: SIM102
        if splits > 1:
            sums, is_last = add_splits(sums, split, partials, counters, GRID.sums)
            real &= is_last

    up = sums[0] + load_bias(entries + _UP, wrapped)
    if GATE is None:
        y = activate(up, ACTIVATION)
    else:
        y = apply_gate(sums[-1] + load_bias(entries + _GATE, wrapped), up, ACTIVATION, CLAMP, FIRST, SECOND)
    at = hidden + tile.pairs[:, None].to(tl.int64) * GRID.outputs + columns[None, :]
    tl.store(at, gpu.rounded(y, hidden.dtype.element_ty), real & (columns < GRID.outputs)[None, :])


@triton.jit(do_not_specialize=[*UNSPECIALISED, "splits", "parts"])
def experts_down(
    hidden: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    DOWN: tl.constexpr,
    ids: tl.tensor,
    rows: tl.tensor,
    owned: tl.tensor,
    order: tl.tensor,
    kind: tl.tensor,
    total: tl.tensor,
    top_k: tl.tensor,
    table: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    splits: tl.tensor,
    GRID: tl.constexpr,
) -> None:
    """`out[pairs, parts, O] = down hidden`, or zeros if dropped. There is one part, or one for each split."""
    source, split = PairSource(ids, rows, owned, order, kind, total, top_k), own_split(splits)
    tile, across = find_tile(
        source, split.tile, tl.num_programs(0) // splits, GRID.experts, GRID.rows, GRID.across
    )
    if tile.bucket > GRID.experts:
        return
    pairs, columns = tile.pairs[:, None].to(tl.int64), across * GRID.columns + tl.arange(0, GRID.columns)
    entry, wrapped, real = table + tile.bucket * _TABLE_ROW + _DOWN, columns % GRID.outputs, pairs >= 0
    xs, downs = hidden + pairs * DOWN.columns, find_rows(entry, wrapped, DOWN)
    y = tl.full((GRID.rows, GRID.columns), 0, tl.float32)
    begin, end = span_of(split, DOWN.columns, GRID.depth)
    for k in range(begin, tl.where(tile.bucket == 0, begin, end), GRID.depth):
        y = multiply(load_inputs(xs, k, DOWN.columns, GRID.depth, real), downs, k, y, DOWN)
    if GRID.may_split:  # noqa: SIM102
        if splits > parts:
            sums, is_last = add_splits((y,), split, partials, counters, GRID.sums)
            y, real = sums[0], real & is_last
    part = split.number % parts
    y += tl.where(part == 0, load_bias(entry, wrapped), 0.0)
    at = out + (pairs * parts + part) * GRID.outputs + columns[None, :]
    tl.store(at, y, real & (columns < GRID.outputs)[None, :])
