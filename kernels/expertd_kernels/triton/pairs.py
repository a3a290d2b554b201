"""Which pairs each program of the experts' products takes: one tile of those that share an expert.

Bucket 0 holds the dropped pairs, and bucket e + 1 those of expert e. Many pairs are sorted by bucket first. A
few are not, and each program looks through them all.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.on_device import PairMask
from expertd_kernels.triton import device as gpu

MOST_UNSORTED = tl.constexpr(128)
_LISTED, _MASKED, _DENSE = map(tl.constexpr, range(3))
_TILES_TOGETHER = tl.constexpr(8)  # row tiles that run side by side, and so share weights in the L2 cache
_SCANNED = 1024
# All kinds and numbers of pairs share one compiled kernel.
UNSPECIALISED = ["ids", "rows", "owned", "kind", "total", "top_k"]


@triton.constexpr_function
def _most_unsorted(experts: int) -> int:
    """Each unsorted pair has its own programs. Most would be idle if the experts had many pairs each."""
    return min(int(MOST_UNSORTED.value), 2 * (experts + 1))


class PairSource(NamedTuple):
    """A call's pairs, as the kernels' arguments. An array that its kind does not use is never read."""

    ids: tl.tensor
    rows: tl.tensor  # each pair's row if they are listed, and the number of real rows if they are masked
    owned: tl.tensor
    order: tl.tensor  # the size of each bucket, and then the sorted pairs
    kind: tl.tensor
    total: tl.tensor
    top_k: tl.tensor

    @classmethod
    def listed(cls, pairs: Tensor, experts: int) -> Self:
        rows, ids = gpu.packed(pairs, torch.int32)
        return cls(ids, rows, ids, ids.new_empty(experts + 1 + len(ids)), _LISTED.value, len(ids), 1)

    @classmethod
    def masked(cls, ids: Tensor, mask: PairMask[Tensor]) -> Self:
        ids, rows, owned = (part.int().contiguous() for part in (ids, mask.rows, mask.owned))
        order = ids.new_empty(len(owned) + 1 + ids.numel())
        return cls(ids, rows, owned, order, _MASKED.value, ids.numel(), ids.shape[1])

    @classmethod
    def dense(cls, x: Tensor) -> Self:
        """Each row goes to expert 0."""
        unused = x.new_empty(1, dtype=torch.int32)
        return cls(unused, unused, unused, unused, _DENSE.value, len(x), 1)

    def needs_sort(self, experts: int) -> bool:
        return bool(self.kind != _DENSE.value and self.total > _most_unsorted(experts))

    def sort(self, experts: int) -> None:
        gpu.launch(group_pairs, (experts + 1,), *self, experts, _SCANNED)

    def most_tiles(self, experts: int, rows: int) -> int:
        total = int(self.total)
        if self.kind == _DENSE.value:
            return -(-total // rows)
        return (total + min(experts + 1, total) * (rows - 1)) // rows if self.needs_sort(experts) else total


class PairTile(NamedTuple):
    """Inside a kernel. A program with no work has a bucket past the last."""

    bucket: tl.tensor
    pairs: tl.tensor  # [ROWS], with -1 in the spare places
    opens_bucket: tl.tensor


@triton.jit
def _buckets(source: PairSource, pairs: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """A place past the last pair is in a bucket past the last."""
    is_masked, exists = source.kind == _MASKED, pairs < source.total
    real_rows = tl.load(source.rows, is_masked, other=source.total)
    experts = tl.load(source.ids + pairs, exists, other=-1)
    kept = (experts >= 0) & (experts < EXPERTS) & (pairs // source.top_k < real_rows)
    kept &= tl.load(source.owned + experts, kept & is_masked, other=1) != 0
    return tl.where(exists, tl.where(kept, experts + 1, 0), EXPERTS + 1)


@triton.jit(do_not_specialize=UNSPECIALISED)
def group_pairs(
    ids: tl.tensor,
    rows: tl.tensor,
    owned: tl.tensor,
    order: tl.tensor,
    kind: tl.tensor,
    total: tl.tensor,
    top_k: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A stable counting sort, with one program a bucket."""
    source, bucket = PairSource(ids, rows, owned, order, kind, total, top_k), tl.program_id(0)
    start = EXPERTS + 1 + bucket * 0
    for first in range(0, total, BLOCK):
        start += tl.sum((_buckets(source, first + tl.arange(0, BLOCK), EXPERTS) < bucket).to(tl.int32))
    count = 0
    for first in range(0, total, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = _buckets(source, pair, EXPERTS) == bucket
        tl.store(order + start + count + tl.cumsum(mine.to(tl.int32), 0) - 1, pair, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(order + bucket, count)


@triton.jit
def _sorted_tile(source: PairSource, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr) -> PairTile:
    buckets = tl.arange(0, triton.next_power_of_2(EXPERTS + 1))
    sizes = tl.load(source.order + buckets, buckets <= EXPERTS, other=0)
    tiles = tl.cdiv(sizes, ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    bucket = tl.sum(before.to(tl.int32))
    first = (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS
    start, size = tl.sum(tl.where(before, sizes, 0)), tl.sum(tl.where(buckets == bucket, sizes, 0))
    ranks = first + tl.arange(0, ROWS)
    return PairTile(
        bucket, tl.load(source.order + EXPERTS + 1 + start + ranks, ranks < size, other=-1), first == 0
    )


@triton.jit
def _unsorted_tile(
    source: PairSource, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> PairTile:
    """There is a program for each pair, and those whose pairs would open a tile take that tile.

    The dropped pairs have the last programs, so that the work starts at once.
    """
    pairs = tl.arange(0, MOST_UNSORTED)
    buckets = _buckets(source, pairs, EXPERTS)
    kept = ((buckets > 0) & (buckets <= EXPERTS)).to(tl.int32)
    kept_so_far = tl.cumsum(kept, 0)
    own = tl.where(kept != 0, kept_so_far - 1, tl.sum(kept) + pairs - kept_so_far) == tile
    bucket = tl.sum(tl.where(own, buckets, 0))
    ranks = tl.where(buckets == bucket, tl.cumsum((buckets == bucket).to(tl.int32), 0) - 1, -1)
    first = tl.sum(tl.where(own, ranks, 0))
    found = tl.max(tl.where(ranks[:, None] == first + tl.arange(0, ROWS)[None, :], pairs[:, None], -1), 0)
    return PairTile(tl.where(first % ROWS == 0, bucket, EXPERTS + 1), found, first == 0)


@triton.jit
def find_tile(
    source: PairSource,
    program: tl.tensor,
    programs: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tuple[PairTile, tl.tensor]:
    """A program's pairs, and which of the `ACROSS` tiles of columns is its own."""
    is_unsorted = (source.kind != _DENSE) & (source.total <= _most_unsorted(EXPERTS))
    together = tl.where(is_unsorted, 1, _TILES_TOGETHER)
    top, in_band = program // (together * ACROSS) * together, program % (together * ACROSS)
    height = tl.minimum(programs // ACROSS - top, together)
    tile = top + in_band % height
    if is_unsorted:
        found = _unsorted_tile(source, tile, EXPERTS, ROWS)
    elif source.kind == _DENSE:
        rows = tile * ROWS + tl.arange(0, ROWS)
        found = PairTile(tl.full((), 1, tl.int32), tl.where(rows < source.total, rows, -1), tile == 0)
    else:
        found = _sorted_tile(source, tile, EXPERTS, ROWS)
    return found, in_band // height


@triton.jit
def rows_of(source: PairSource, pairs: tl.tensor) -> tl.tensor:
    is_listed = source.kind == _LISTED
    return tl.where(
        is_listed, tl.load(source.rows + pairs, is_listed & (pairs >= 0), other=0), pairs // source.top_k
    )
