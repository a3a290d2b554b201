"""Times a worker's kernels, so that a router can compare its workers."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from expertd.rpc.stats import MEASURED_EXPERTS, MEASURED_ROWS
from expertd.weights.experts import ExpertId
from expertd.worker.fetching.supply import ExpertSupply
from expertd.worker.offload.cache import ExpertCache
from expertd.worker.offload.mover import TableMover
from expertd_kernels import ExpertTable, Kernels, Share

_SECONDS, _SAMPLE_BYTES = 0.1, 128 << 20


def expert_seconds(
    kernels: Kernels,
    cache: ExpertCache,
    mover: TableMover,
    supply: ExpertSupply,
    candidates: Sequence[ExpertId],
) -> float:
    """The seconds that a resident expert takes. It changes no count, and calls go on meanwhile.

    If none is resident, it loads some of the `candidates` for the time.
    """
    count = max(_SAMPLE_BYTES // mover.slots.pools[-1].size, 1)
    temporary = [] if cache else _sample(candidates, count)
    for key in filter(cache.has_room, temporary):
        with supply.holding([key]), cache.lock:
            cache.fill([key], counted=False)
    with cache.lock:
        calls = _calls_on(_sample(cache, count))
    # All but the waits for the lock counts, since a throttled process is stopped at any point.
    experts, waited = 0, 0.0
    began = time.perf_counter()
    while not experts or time.perf_counter() < began + _SECONDS:
        layer, wanted = next(calls, (0, []))
        asked = time.perf_counter()
        with cache.lock:
            waited += time.perf_counter() - asked
            if wanted and all((layer, expert) in cache for expert in wanted):
                _run_call(kernels, mover.tables[layer], wanted)
                experts += len(wanted)
            else:  # they were evicted meanwhile
                with supply.holding(spare := [] if cache else candidates[:1]):
                    cache.fill(spare)
                calls = _calls_on(_sample(cache, count))
        cache.lock.give_way()
    seconds = time.perf_counter() - began - waited
    with cache.lock:
        cache.offload(temporary, counted=False)
    return seconds / experts


def _sample(keys: Iterable[ExpertId], count: int) -> list[ExpertId]:
    """Picks up to `count`, with no more from a layer than one call takes."""
    layers = itertools.groupby(sorted(keys), lambda key: key[0])
    calls = (itertools.islice(group, MEASURED_EXPERTS) for _, group in layers)
    return list(itertools.islice(itertools.chain.from_iterable(calls), count))


def _calls_on(keys: Sequence[ExpertId]) -> Iterator[tuple[int, list[int]]]:
    """Cycles through the layers and their experts, so that the processor's cache does not flatter."""
    layers = defaultdict(list)
    for layer, expert in keys:
        layers[layer].append(expert)
    return itertools.cycle(layers.items())


def _run_call(kernels: Kernels, table: ExpertTable, experts: list[int]) -> None:
    """Returns when the device has finished."""
    x = kernels.zeros(MEASURED_ROWS, table.shape.hidden_size)
    pairs = np.array([list(range(MEASURED_ROWS)) * len(experts), np.repeat(experts, MEASURED_ROWS)], np.int32)
    kernels.download(kernels.experts(Share(x, pairs), table)[:1])
