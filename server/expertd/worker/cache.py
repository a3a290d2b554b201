"""Which expert is in which slot of fast memory, and the order in which a call's experts are computed."""

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple, Protocol

import numpy as np

from expertd.models.experts import ExpertId
from expertd.worker.policy import Policy
from expertd_kernels import Host

# The most loads under way. It is also the most residents that one pass over a long prompt can push out.
_WINDOW = 8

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

    def __init__(self, experts: int, capacity: int, mover: Mover, policy: Policy) -> None:
        self.capacity = capacity
        self.slots: dict[ExpertId, int] = {}
        self.hits = self.misses = self.evictions = 0
        self.stalled_seconds = 0.0
        self._experts, self._mover, self._policy = experts, mover, policy
        self._free = list(range(capacity))  # a heap, so that memory is filled from the bottom
        self._holder = np.zeros(capacity, np.int64)  # each slot's expert, as the policy numbers them
        self._evictable = np.zeros(capacity, bool)  # filled, and not needed by the running call

    def run(self, layer: int, counts: Host, rows: int, compute: Compute) -> None:
        """Has each expert with a count computed once: resident ones first, while the others load."""
        self._policy.observe(layer, counts, rows)
        needed = [(layer, expert) for expert in np.flatnonzero(counts).tolist()]
        ready = [key for key in needed if key in self.slots]
        self.hits += len(ready)
        self.misses += len(needed) - len(ready)
        if len(ready) == len(needed):
            compute([expert for _, expert in ready], [])
            return

        loads: deque[_Load] = deque()
        try:
            self._pin(ready, True)
            queue, cold = self._sort_misses([key for key in needed if key not in self.slots], counts, rows)
            while ready or cold or queue or loads:
                while queue and len(loads) < _WINDOW and (self._free or self._evictable.any()):
                    loads.append(self._start(queue.popleft()))
                if ready or cold:
                    compute([expert for _, expert in ready], [expert for _, expert in cold])
                    self._pin(ready, False)
                    ready, cold = [], []
                else:  # half of the loads go on while the others are computed
                    began = time.perf_counter()
                    ready = [self._finish(loads) for _ in range(-(-len(loads) // 2) if queue else len(loads))]
                    self.stalled_seconds += time.perf_counter() - began
        finally:
            self._abandon(loads)
            self._pin([key for key in needed if key in self.slots], False)

    def fill(self, keys: Sequence[ExpertId]) -> None:
        """Loads as many of these as there are free slots for."""
        loads: deque[_Load] = deque()
        try:
            for key in keys:
                if self._free and key not in self.slots:
                    loads.append(self._start(key))
            while loads:
                self._pin([self._finish(loads)], False)
        finally:
            self._abandon(loads)

    def offload(self, keys: Iterable[ExpertId]) -> None:
        """Evicts those that are resident, and gives their memory back."""
        resident = [key for key in keys if key in self.slots]
        for key in resident:
            heapq.heappush(self._free, self._evict(key))
        if resident:
            self._mover.release(self._free)

    def _sort_misses(
        self, misses: list[ExpertId], counts: Host, rows: int
    ) -> tuple[deque[ExpertId], list[ExpertId]]:
        """Those to load, hottest first, and those to compute cold."""
        scores, queue, cold = self._policy.scores, deque[ExpertId](), list[ExpertId]()
        misses.sort(key=lambda key: -scores[self._number(key)])
        victims = self._coldest(len(misses) - len(self._free))
        for key in misses:
            rank = len(queue) - len(self._free)
            admitted = rank < 0 or (
                rank < len(victims) and self._policy.admits(self._number(key), victims[rank], rows)
            )
            (queue if admitted or not self._mover.computes_cold(int(counts[key[1]])) else cold).append(key)
        return queue, cold

    def _coldest(self, count: int) -> list[int]:
        holders = self._holder[self._evictable]
        if count <= 0 or not len(holders):
            return []
        scores = self._policy.scores[holders]
        some = scores.argpartition(min(count, len(holders)) - 1)[:count]
        return list(holders[some[scores[some].argsort()]].tolist())

    def _start(self, key: ExpertId) -> _Load:
        if not self._free:
            self._free.append(self._evict(divmod(self._coldest(1)[0], self._experts)))
        load = _Load(key, self._free[0], self._mover.load(key, self._free[0]))
        heapq.heappop(self._free)
        return load

    def _finish(self, loads: deque[_Load]) -> ExpertId:
        """Waits for the oldest load. Its expert is then resident and pinned."""
        key, slot, done = loads[0]
        done.result()
        self._mover.install(key, slot)
        loads.popleft()
        self.slots[key], self._holder[slot] = slot, self._number(key)
        return key

    def _abandon(self, loads: deque[_Load]) -> None:
        """After a failure. A slot is free only when nothing writes to it any more."""
        wait([load.done for load in loads])
        for load in loads:
            heapq.heappush(self._free, load.slot)

    def _evict(self, key: ExpertId) -> int:
        slot = self.slots.pop(key)
        self._evictable[slot] = False
        self._mover.remove(key)
        self.evictions += 1
        return slot

    def _pin(self, keys: list[ExpertId], pinned: bool) -> None:
        for key in keys:
            self._evictable[self.slots[key]] = not pinned

    def _number(self, key: ExpertId) -> int:
        return key[0] * self._experts + key[1]
