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
