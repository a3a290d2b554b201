"""Which worker the router sends each expert's rows to."""

from collections.abc import Sequence

import numpy as np

from expertd.models.experts import ExpertId
from expertd_kernels import Host


def place(experts: Sequence[int], workers: int) -> list[Host]:
    """For layers of these many experts, each layer's int32 `owners[E]`.

    The deal runs on from one layer to the next, so shares differ by at most one in a layer and in all.
    """
    owners = np.arange(sum(experts), dtype=np.int32) % np.int32(workers)
    return np.split(owners, np.cumsum(experts)[:-1])


def placed_on(owners: Sequence[Host], worker: int) -> list[ExpertId]:
    return [
        (layer, int(expert)) for layer, row in enumerate(owners) for expert in np.flatnonzero(row == worker)
    ]


def without(owners: Sequence[Host], lost: int, workers: int) -> list[Host]:
    """Deals out one worker's experts to the others, which keep their own, and are numbered on without it."""
    flat = np.concatenate(owners)
    orphans = flat == lost
    flat -= flat > lost
    flat[orphans] = np.arange(np.count_nonzero(orphans)) % (workers - 1)
    return np.split(flat, np.cumsum([len(layer) for layer in owners])[:-1])
