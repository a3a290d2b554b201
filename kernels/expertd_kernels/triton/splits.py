"""Split K: several programs share the columns of one tile's weights, and the last to finish adds their sums.

It adds them in a fixed order, so the result does not depend on which one is last.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.triton import chip

_MOST = tl.constexpr(8)


def count_splits(programs: int, most: int, device: torch.device) -> int:
    """As many as give each multiprocessor two programs."""
    return max(1, min(2 * chip.multiprocessors(device) // max(programs, 1), most, _MOST.value))


def new_counters(tiles: int, device: torch.device) -> Tensor:
    """They are zero between launches. Launches that share them must be on one stream."""
    return torch.zeros(tiles, dtype=torch.int32, device=device)


def new_partials(tiles: int, splits: int, size: int, device: torch.device) -> Tensor:
    """Room for the `size` sums of each split of each tile."""
    return torch.empty(tiles * splits * size if splits > 1 else 1, dtype=torch.float32, device=device)


class KSplit(NamedTuple):
    """A program's place, inside a kernel. The splits of a tile are neighbours along the grid's first axis."""

    tile: tl.tensor
    number: tl.tensor
    splits: tl.tensor


@triton.jit
def own_split(splits: tl.tensor) -> KSplit:
    return KSplit(tl.program_id(0) // splits, tl.program_id(0) % splits, splits)


@triton.jit
def span_of(split: KSplit, WIDTH: tl.constexpr, DEPTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns that it multiplies, in whole steps."""
    STEPS: tl.constexpr = (WIDTH + DEPTH - 1) // DEPTH
    return split.number * STEPS // split.splits * DEPTH, (split.number + 1) * STEPS // split.splits * DEPTH


@triton.jit
def _cells(values: tl.tensor) -> tl.tensor:
    return tl.arange(0, values.shape[0])[:, None] * values.shape[1] + tl.arange(0, values.shape[1])[None, :]


@triton.jit
def add_splits(
    sums: tl.tuple, split: KSplit, partials: tl.tensor, counters: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Gives the totals of a tuple of matrices, which have `SIZE` values in all, and whether it is the last.

    Only the last program's totals mean anything.
    """
    room = partials + split.tile * split.splits * SIZE
    at = room + split.number * SIZE
    for index in tl.static_range(len(sums)):
        tl.store(at + _cells(sums[index]), sums[index])
        at += sums[index].shape[0] * sums[index].shape[1]
    tl.debug_barrier()  # one thread makes the release below, and it must cover the stores of all
    is_last = tl.atomic_add(counters + split.tile, 1, sem="acq_rel") == split.splits - 1
    tl.store(counters + split.tile, 0, is_last)
    totals: tl.tuple = ()
    for index in tl.static_range(len(sums)):
        cells = room + _cells(sums[index])
        total = tl.zeros(cells.shape, tl.float32)
        for other in tl.static_range(_MOST):
            wanted = is_last & (other < split.splits)
            total += tl.load(
                cells + other * SIZE, wanted, other=0.0, cache_modifier=".cg"
            )  # past the L1 cache
        totals = totals + (total,)  # noqa: RUF005
        room += cells.shape[0] * cells.shape[1]
    return totals, is_last
