"""Which expert is in which slot of fast memory, and the order in which a call's experts are computed."""

import bisect
import heapq
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from itertools import islice
from typing import NamedTuple, Protocol

from expertd.weights.experts import ExpertId
from expertd.worker.offload.policy import EvictionPolicy

# The most loads under way. A long prompt on a GPU streams through this many of the coldest slots.
_WINDOW = 8
_CALM_HITS = 4096  # in a row

# Takes experts that are resident, and experts to compute cold.
Compute = Callable[[list[int], list[int]], None]


class Mover(Protocol):
    """The part that moves bytes, and all that differs between a CPU and a GPU."""

    def load(self, key: ExpertId, slot: int) -> Future[None]:
        """Starts to fill a slot, once the work already started is done with it."""

    def install(self, key: ExpertId, slot: int) -> None:
        """Points the kernels at a filled slot."""

    def remove(self, key: ExpertId) -> None: ...

    def release(self, slots: Sequence[int]) -> None:
        """These are all the empty slots. Their memory goes back to the system."""

    def computes_cold(self, rows: int) -> bool:
        """Whether that many rows are computed sooner where the expert lies than by loading it."""


class _Load(NamedTuple):
    key: ExpertId
    slot: int
    done: Future[None]


class ExpertCache:
    """One caller at a time. No load outlives the method that started it."""

    def __init__(self, capacity: int, mover: Mover, policy: EvictionPolicy) -> None:
        self.capacity = capacity
        self.slots: dict[ExpertId, int] = {}
        self.hits = self.misses = self.evictions = 0
        self.stalled_seconds = 0.0
        self._mover, self._policy = mover, policy
        self._free = list(range(capacity))  # a heap, so that memory is filled from the bottom
        self._ranking: deque[ExpertId] = deque()  # the residents, coldest first
        self._ranked_at = self._calm_at = 0

    @property
    def is_calm(self) -> bool:
        """Whether misses are so rare that the policy need not hear of calls which have none."""
        return self.hits >= self._calm_at

    def run(self, layer: int, counts: Mapping[int, int], rows: int, compute: Compute) -> None:
        """Has each expert in `counts` computed once: resident and cold ones first, while the others load."""
        self._policy.observe(layer, counts, rows)
        ready = [expert for expert in counts if (layer, expert) in self.slots]
        self.hits += len(ready)
        self.misses += len(counts) - len(ready)
        queue, cold = deque[ExpertId](), list[int]()
        if len(ready) < len(counts):
            self._calm_at = self.hits + _CALM_HITS
            queue, cold = self._sort_misses(layer, counts, rows)
        loads: deque[_Load] = deque()
        try:
            while ready or cold or queue or loads:
                while queue and len(loads) < _WINDOW and self._make_room(layer, ready, _WINDOW - len(loads)):
                    loads.append(self._start(queue.popleft()))
                if ready or cold:
                    compute(ready, cold)
                    ready, cold = [], []
                else:  # half of the loads go on while the others are computed
                    began = time.perf_counter()
                    ready = [
                        self._finish(loads)[1] for _ in range(-(-len(loads) // 2) if queue else len(loads))
                    ]
                    self.stalled_seconds += time.perf_counter() - began
        finally:
            self._abandon(loads)

    def fill(self, keys: Sequence[ExpertId]) -> None:
        """Loads as many of these as there are free slots for."""
        loads: deque[_Load] = deque()
        try:
            for key in keys:
                if self._free and key not in self.slots:
                    loads.append(self._start(key))
            while loads:
                self._finish(loads)
        finally:
            self._abandon(loads)

    def offload(self, keys: Iterable[ExpertId]) -> None:
        """Evicts those that are resident, and gives their memory back."""
        if resident := [key for key in keys if key in self.slots]:
            for key in resident:
                self._evict(key)
            self._ranking = deque(key for key in self._ranking if key in self.slots)
            self._mover.release(self._free)

    def _sort_misses(
        self, layer: int, counts: Mapping[int, int], rows: int
    ) -> tuple[deque[ExpertId], list[int]]:
        """Those to load, hottest first, and those to compute cold."""
        policy, queue, cold = self._policy, deque[ExpertId](), []
        # Scores change slowly, so residents are ranked again only after as many lookups as there are slots.
        if self.hits + self.misses - self._ranked_at >= self.capacity:
            self._ranking = deque(sorted(self.slots, key=policy.score))
            self._ranked_at = self.hits + self.misses
        victims, admitting = self._victims(layer, counts), not policy.is_bulk(rows)
        misses = [(layer, expert) for expert in counts if (layer, expert) not in self.slots]
        for key in sorted(misses, key=policy.score, reverse=True):
            if full := len(queue) >= len(self._free):
                admitting = admitting and policy.prefers(key, next(victims, key))
            if not full or admitting or not self._mover.computes_cold(counts[key[1]]):
                queue.append(key)
            else:
                cold.append(key[1])
        return queue, cold

    def _victims(self, layer: int, needed: Container[int], among: int | None = None) -> Iterator[ExpertId]:
        return (key for key in islice(self._ranking, among) if key[0] != layer or key[1] not in needed)

    def _make_room(self, layer: int, in_use: list[int], among: int) -> bool:
        """If the few coldest are in use, it is better to wait for them than to evict a warmer one."""
        if not self._free and (victim := next(self._victims(layer, in_use, among), None)):
            self._ranking.remove(victim)
            self._evict(victim)
        return bool(self._free)

    def _start(self, key: ExpertId) -> _Load:
        load = _Load(key, self._free[0], self._mover.load(key, self._free[0]))
        heapq.heappop(self._free)
        return load

    def _finish(self, loads: deque[_Load]) -> ExpertId:
        """Waits for the oldest load, and makes its expert resident."""
        key, slot, done = loads[0]
        done.result()
        self._mover.install(key, slot)
        loads.popleft()
        self.slots[key] = slot
        self._ranking.insert(
            bisect.bisect(self._ranking, self._policy.score(key), key=self._policy.score), key
        )
        return key

    def _abandon(self, loads: deque[_Load]) -> None:
        """After a failure. A slot is free only when nothing writes to it any more."""
        for load in loads:
            wait([load.done])
            heapq.heappush(self._free, load.slot)

    def _evict(self, key: ExpertId) -> None:
        heapq.heappush(self._free, self.slots.pop(key))
        self._mover.remove(key)
        self.evictions += 1
