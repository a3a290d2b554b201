"""The grouped expert FFN, in three launches whatever the number of experts.

Pairs are sorted by expert once. Each program of the two products then takes one tile of one expert's
pairs, and finds that expert's weights through a table of addresses. Bucket 0 holds the dropped pairs, and
bucket e + 1 those of expert e.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.interface import Expert, ExpertShape, clamp_parts
from expertd_kernels.on_device import PairMask
from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.activations import activate, apply_gate
from expertd_kernels.triton.matrix import (
    ENTRY,
    DeviceMatrix,
    find_rows,
    load_bias,
    load_inputs,
    matrix_type,
    multiply,
)
from expertd_kernels.triton.tiles import ExpertTile, expert_tile, expert_tiles
from expertd_kernels.weights import PLAIN, Encoding, Host

# A bucket's row of the table has an entry for each of its three matrices.
_GATE, _UP, _DOWN, _TABLE_ROW = (tl.constexpr(place * ENTRY.value) for place in range(4))
_TILES_TOGETHER = tl.constexpr(8)  # row tiles that run side by side, and so share weights in the L2 cache
_SCANNED = 1024


@triton.jit(do_not_specialize=["pairs", "keep_tally"], do_not_specialize_on_alignment=["ids"])
def group_pairs(
    ids: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    tally: tl.tensor,
    pairs: tl.tensor,
    keep_tally: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A stable counting sort, with one program a bucket."""
    bucket = tl.program_id(0)
    start = 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        start += tl.sum((tl.load(ids + pair, pair < pairs, other=bucket) + 1 < bucket).to(tl.int32))
    count = 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = tl.load(ids + pair, pair < pairs, other=bucket) + 1 == bucket
        tl.store(order + start + count + tl.cumsum(mine.to(tl.int32), 0) - 1, pair, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + bucket, count)
    if keep_tally * count > 0:
        tl.atomic_add(tally + 2 * bucket, 1)
        tl.atomic_add(tally + 2 * bucket + 1, count)


@triton.jit
def _find_tile(
    counts: tl.tensor, BUCKETS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, ACROSS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's bucket, its first and last places in the sorted order, and its column tile."""
    program, per_band = tl.program_id(0), _TILES_TOGETHER * ACROSS
    top = program // per_band * _TILES_TOGETHER
    height = tl.minimum(tl.num_programs(0) // ACROSS - top, _TILES_TOGETHER)
    tile, column = top + program % per_band % height, program % per_band // height

    buckets = tl.arange(0, PADDED)
    sizes = tl.load(counts + buckets, buckets < BUCKETS, other=0)
    tiles = tl.cdiv(sizes, ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    bucket = tl.sum(before.to(tl.int32))
    start = tl.sum(tl.where(before, sizes, 0))
    first = start + (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS
    return bucket, first, start + tl.sum(tl.where(buckets == bucket, sizes, 0)) - 1, column


@triton.jit(do_not_specialize_on_alignment=["row_of"])
def experts_up(
    x: tl.tensor,
    row_of: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    hidden: tl.tensor,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    INTERMEDIATE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CLAMP: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    COLUMNS: tl.constexpr,
    BUCKETS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`hidden = activation(gate x) * up x`, in sorted order. Rows of `x` are gathered as they are read."""
    bucket, first, last, across = _find_tile(
        counts, BUCKETS, PADDED, ROWS, (INTERMEDIATE + COLUMNS - 1) // COLUMNS
    )
    if (bucket == 0) | (bucket >= BUCKETS):
        return
    # Spare rows and columns repeat real ones, so only the last step along the inputs needs a mask.
    places, columns = first + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.load(row_of + tl.load(order + tl.minimum(places, last))).to(tl.int64)
    entries, wrapped = table + bucket * _TABLE_ROW, columns % INTERMEDIATE
    xs = x + rows[:, None] * UP.columns
    ups = find_rows(entries + _UP, wrapped, UP)
    up = tl.zeros((ROWS, COLUMNS), tl.float32)
    if GATE is not None:
        gates = find_rows(entries + _GATE, wrapped, GATE)
        gate = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, UP.columns, DEPTH):
        values = load_inputs(xs, k, UP.columns, DEPTH)
        up = multiply(values, ups, k, up, UP)
        if GATE is not None:
            gate = multiply(values, gates, k, gate, GATE)
    up += load_bias(entries + _UP, wrapped)
    if GATE is None:
        y = activate(up, ACTIVATION)
    else:
        y = apply_gate(gate + load_bias(entries + _GATE, wrapped), up, ACTIVATION, CLAMP, FIRST, SECOND)
    real = (places <= last)[:, None] & (columns < INTERMEDIATE)[None, :]
    tl.store(
        hidden + places[:, None].to(tl.int64) * INTERMEDIATE + columns[None, :],
        gpu.rounded(y, hidden.dtype.element_ty),
        real,
    )


@triton.jit
def experts_down(
    hidden: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    DOWN: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BUCKETS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out = down hidden`, scattered back to the pairs' own order."""
    bucket, first, last, across = _find_tile(
        counts, BUCKETS, PADDED, ROWS, (OUT_WIDTH + COLUMNS - 1) // COLUMNS
    )
    if bucket >= BUCKETS:
        return
    places, columns = first + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)
    entry, wrapped = table + bucket * _TABLE_ROW + _DOWN, columns % OUT_WIDTH
    xs = hidden + tl.minimum(places, last)[:, None].to(tl.int64) * DOWN.columns
    downs = find_rows(entry, wrapped, DOWN)
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, tl.where(bucket == 0, 0, DOWN.columns), DEPTH):
        y = multiply(load_inputs(xs, k, DOWN.columns, DEPTH), downs, k, y, DOWN)
    pairs = tl.load(order + tl.minimum(places, last)).to(tl.int64)
    real = (places <= last)[:, None] & (columns < OUT_WIDTH)[None, :]
    tl.store(out + pairs[:, None] * OUT_WIDTH + columns[None, :], y + load_bias(entry, wrapped), real)


def _product_dtype(encodings: Sequence[Encoding]) -> torch.dtype:
    first, *others = formats = {encoding.format for encoding in encodings}
    if not formats.issubset(PLAIN):
        return torch.bfloat16
    return torch.float32 if others else gpu.DTYPES[first]


class Table:
    """The address of each expert's weights. Moving an expert rewrites one entry."""

    reading_seconds = 0.0

    def __init__(self, shape: ExpertShape, encodings: Sequence[Encoding], device: torch.device) -> None:
        self.shape, self._device = shape, device
        gate, up, down = encodings
        self._encodings = [gate if shape.gated else None, up, down]
        self._gate = matrix_type(gate, shape.hidden_size) if shape.gated else None
        self._up = matrix_type(up, shape.hidden_size)
        self._down = matrix_type(down, shape.intermediate_size)
        used = [encoding for encoding in self._encodings if encoding]
        self.dtype = _product_dtype(used)  # what `x` is rounded to
        quantised = any(encoding.format not in PLAIN for encoding in used)
        self._tiles = expert_tiles(self.dtype, gpu.shared_memory(device), quantised=quantised)
        self._held: dict[int, list[DeviceMatrix | None]] = {}
        self._entries = np.zeros((shape.experts + 1, 3, ENTRY.value), np.int64)
        self._uploaded = gpu.to_device(self._entries, device)  # graphs hold its address
        self._is_stale = False
        self._tally = torch.zeros(shape.experts + 1, 2, dtype=torch.int64, device=device)

    def put(self, index: int, expert: Expert) -> None:
        shape = self.shape
        sizes = [(shape.intermediate_size, shape.hidden_size)] * 2 + [
            (shape.output_size, shape.intermediate_size)
        ]
        expected = sizes if shape.gated else [None, *sizes[1:]]
        if not 0 <= index < shape.experts or [w and w.shape for w in expert] != expected:
            raise ValueError(f"expert {index} does not fit {shape}")
        for weight, encoding in zip(expert, self._encodings, strict=True):
            if weight and weight.encoding != encoding:
                raise ValueError(f"expert {index} has {weight.encoding} where its layer has {encoding}")
        held = self._held[index] = [DeviceMatrix.of(w, self._device) if w else None for w in expert]
        for entry, matrix in zip(self._entries[index + 1], held, strict=True):
            entry[:] = matrix.addresses() if matrix else 0
        self._is_stale = True

    def flush(self) -> None:
        if self._is_stale:
            self._uploaded.copy_(gpu.to_device(self._entries, self._device))
            self._is_stale = False

    def drop(self, index: int) -> None:
        del self._held[index]

    def tally(self) -> Host:
        return gpu.peek(self._tally)[1:]

    def warm_up(self) -> None:
        x = torch.zeros(1, self.shape.hidden_size, device=self._device)
        for tile in () if gpu.INTERPRETED else self._tiles:
            self._run(x, gpu.to_device(np.array([[0], [-1]], np.int32), self._device), tile, keep_tally=False)

    def run_unchecked(self, x: Tensor, pairs: Tensor) -> Tensor:
        """Pairs on the device come from `split`. They need every expert, and the device counts them."""
        tile = self._tile_for(x, pairs.shape)
        self._require(set(range(self.shape.experts)) if len(self._held) < self.shape.experts else set())
        return self._run(x, pairs, tile, keep_tally=True)

    def run_dense(self, x: Tensor) -> Tensor:
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
        return self._run(x, torch.stack([rows, rows * 0]), self._tile_for(x, (2, len(x))), keep_tally=False)

    def run_owned(self, x: Tensor, ids: Tensor, mask: PairMask[Tensor]) -> Tensor:
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None].expand_as(ids)
        known = ids.clamp(0, self.shape.experts - 1)
        kept = (known == ids) & (mask.owned[known] != 0) & (rows < mask.rows)
        pairs = torch.stack([rows, ids.masked_fill(~kept, -1)]).flatten(1)
        y = self._run(x, pairs, self._tile_for(x, pairs.shape), keep_tally=True)
        return y.view(*ids.shape, 1, self.shape.output_size)

    def run(self, x: Tensor, pairs: Host) -> Tensor:
        tile = self._tile_for(x, pairs.shape)
        pairs = pairs.copy()  # it may lie in memory that another process can write
        if pairs.size and not 0 <= pairs[0].min() <= pairs[0].max() < len(x):
            raise ValueError(f"a row is outside [0, {len(x)})")
        self._require(set(pairs[1].tolist()) - {-1})
        return self._run(x, gpu.to_device(pairs.astype(np.int32), self._device), tile, keep_tally=False)

    def _tile_for(self, x: Tensor, pairs: tuple[int, ...]) -> ExpertTile:
        if x.shape[1:] != (self.shape.hidden_size,) or len(pairs) != 2 or pairs[0] != 2:
            raise ValueError(f"x {tuple(x.shape)} and pairs {tuple(pairs)} do not fit {self.shape}")
        return expert_tile(self._tiles, pairs[1], max(len(self._held), 1))

    def _require(self, experts: set[int]) -> None:
        if absent := experts - self._held.keys():
            raise ValueError(f"expert {min(absent)} is not in the table")

    def _run(self, x: Tensor, pairs: Tensor, tile: ExpertTile, *, keep_tally: bool) -> Tensor:
        shape, count, buckets = self.shape, pairs.shape[1], self.shape.experts + 1
        out = x.new_empty((count, shape.output_size), dtype=torch.float32)
        if count == 0:
            return out
        self.flush()
        x, (rows, ids) = gpu.packed(x, self.dtype), pairs
        order, counts, hidden = (
            ids.new_empty(count),
            ids.new_empty(buckets),
            x.new_empty(count, shape.intermediate_size),
        )
        gpu.launch(group_pairs, (buckets,), ids, order, counts, self._tally, count, int(keep_tally), _SCANNED)

        tiles = (count + min(buckets, count) * (tile.rows - 1)) // tile.rows  # the most that there can be
        where = order, counts, self._uploaded
        tiling = buckets, triton.next_power_of_2(buckets), tile.rows, tile.depth
        columns = tile.columns // 2 if shape.gated else tile.columns
        grid = (tiles * triton.cdiv(shape.intermediate_size, columns),)
        clamp, numbers = clamp_parts(shape.clamp)
        activation = shape.activation.value, clamp, *(*numbers, 0.0, 0.0)[:2]
        up = self._gate, self._up, shape.intermediate_size, *activation, columns
        gpu.launch(experts_up, grid, x, rows, *where, hidden, *up, *tiling, **tile.options)
        grid = (tiles * triton.cdiv(shape.output_size, tile.columns),)
        down = self._down, shape.output_size, tile.columns
        gpu.launch(experts_down, grid, hidden, *where, out, *down, *tiling, **tile.options)
        return out
