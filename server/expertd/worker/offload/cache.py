"""Which expert is in which slot of fast memory, and the order in which a call's experts are computed."""

import bisect
import heapq
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from itertools import islice
from typing import NamedTuple, Protocol

from expertd.planner.slots import Slots
from expertd.runtime.watchdog import WatchedLock
from expertd.weights.experts import ExpertId
from expertd.worker.offload.policy import EvictionPolicy

# Misses that have to be loaded, but are not to stay, stream through this many of the coldest slots.
WINDOW = 8
# After a miss, the eviction policy hears of every call until there have been this many hits in a row.
_OBSERVED_HITS = 4096

# Takes experts that are resident, and experts to compute cold.
Compute = Callable[[list[int], list[int]], None]


class Mover(Protocol):
    """The part that moves bytes, and all that differs between a CPU and a GPU."""

    def load(self, key: ExpertId, slot: int) -> Future[None]:
        """Starts to fill a slot, once earlier work is done with it. After the result it can be installed."""

    def install(self, key: ExpertId, slot: int) -> None:
        """Points the kernels at a filled slot."""

    def remove(self, key: ExpertId) -> None: ...

    def release(self, slots: Sequence[int]) -> None:
        """These are all the empty slots. Their memory goes back to the system."""

    def computes_cold(self, rows: int) -> bool:
        """Whether that many rows are computed sooner where the expert lies than by loading it."""


class PendingLoad(NamedTuple):
    key: ExpertId
    slot: int
    done: Future[None]


class _PoolState:
    """An expert only ever displaces another of its own pool."""

    def __init__(self, slots: range) -> None:
        self.free = list(slots)  # a heap, so that memory is filled from the bottom
        self.ranking: deque[ExpertId] = deque()  # the residents, coldest first


class ExpertCache(Mapping[ExpertId, int]):
    """Maps each resident expert to its slot. It is the one record of residency, and counts its own traffic.

    Whoever changes it, or computes from its slots, holds `lock`. No load outlives the method that started it.
    """

    def __init__(
        self,
        slots: Slots,
        mover: Mover,
        policy: EvictionPolicy,
        expert_bytes: Sequence[int],
        lock: WatchedLock | None = None,
    ) -> None:
        """`expert_bytes` has the size of an expert in each layer."""
        self.capacity = slots.capacity
        self.lock = lock or WatchedLock()
        self.hits = self.misses = self.evictions = self.loaded_bytes = 0
        self.stalled_seconds = 0.0
        self.version = 0  # rises whenever an expert comes or goes
        self._mover, self._policy, self._expert_bytes = mover, policy, expert_bytes
        self._slots = [dict[int, int]() for _ in expert_bytes]  # for each layer, by expert
        self._pools = {pool: _PoolState(pool.slots) for pool in slots.pools}
        self._pool_of = [self._pools[pool] for pool in slots.of_layer]
        self._ranked_at = self._observing_until = 0
        self._placed = [set[int]() for _ in expert_bytes]
        self.wanted: set[ExpertId] = set()  # to be loaded between calls
        self.inherited: set[ExpertId] = set()  # those that calls have named, though they are not placed here

    def __getitem__(self, key: ExpertId) -> int:
        return self._slots[key[0]][key[1]]

    def __iter__(self) -> Iterator[ExpertId]:
        return ((layer, expert) for layer, slots in enumerate(self._slots) for expert in list(slots))

    def __len__(self) -> int:
        return sum(map(len, self._slots))

    @property
    def resident_bytes(self) -> int:
        return sum(len(slots) * size for slots, size in zip(self._slots, self._expert_bytes, strict=True))

    @property
    def is_observing(self) -> bool:
        """Whether the eviction policy wants to hear of every call, as it does for a while after a miss."""
        return self.hits < self._observing_until

    def residents_in(self, layer: int) -> int:
        return len(self._slots[layer])

    def expect(self, placed: Iterable[ExpertId]) -> None:
        """These are the experts that calls will name."""
        self._placed, self.wanted, self.inherited = [set() for _ in self._placed], set(), set()
        for layer, expert in placed:
            self._placed[layer].add(expert)

    def holds(self, layer: int, experts: set[int]) -> bool:
        return experts <= self._slots[layer].keys()

    def has_room(self, key: ExpertId) -> bool:
        return bool(self._pool_of[key[0]].free)

    def hit_all(self, layer: int, experts: set[int]) -> bool:
        """The fast path: counts a call whose experts are all resident, unless there was a recent miss.

        The eviction policy does not hear of such a call. After False, the call must go through `run`.
        """
        if self.is_observing or not experts <= self._slots[layer].keys():
            return False
        self.hits += len(experts)
        return True

    def run(self, layer: int, counts: Mapping[int, int], rows: int, compute: Compute) -> None:
        """Has each expert in `counts` computed once: resident and cold ones first, while the others load."""
        ready = self._look_up(layer, counts, rows)
        queue, cold = deque[ExpertId](), list[int]()
        if len(ready) < len(counts):
            queue, cold = self._sort_misses(layer, counts, rows)
        loads: deque[PendingLoad] = deque()
        try:
            while ready or cold or queue or loads:
                while queue and len(loads) < WINDOW and self._make_room(layer, ready, WINDOW - len(loads)):
                    loads.append(self._start(queue.popleft()))
                if ready or cold:
                    compute(ready, cold)
                    ready, cold = [], []
                else:
                    ready = [expert for _, expert in self._finish_wave(loads, more=bool(queue))]
        finally:
            self._abandon(loads)

    def fill(self, keys: Sequence[ExpertId], *, counted: bool = True) -> None:
        """Loads as many of these as there are free slots for. A benchmark's loads are not `counted`."""
        loads: deque[PendingLoad] = deque()
        try:
            for key in keys:
                if self.has_room(key) and key not in self:
                    loads.append(self._start(key))
            while loads:
                self._finish(loads, counted=counted)
        finally:
            self._abandon(loads)

    def offload(self, keys: Iterable[ExpertId], *, counted: bool = True) -> None:
        """Evicts those that are resident, and gives their memory back."""
        if resident := [key for key in keys if key in self]:
            for key in resident:
                self._evict(key, counted=counted)
            for pool in self._pools.values():
                pool.ranking = deque(key for key in pool.ranking if key in self)
            self._mover.release([slot for pool in self._pools.values() for slot in pool.free])

    def _look_up(self, layer: int, counts: Mapping[int, int], rows: int) -> list[int]:
        """Counts a call, and returns those of its experts that are resident."""
        self._policy.observe(layer, counts, rows)
        ready = [expert for expert in counts if expert in self._slots[layer]]
        self.hits += len(ready)
        self.misses += len(counts) - len(ready)
        if len(ready) < len(counts):
            self._observing_until = self.hits + _OBSERVED_HITS
        return ready

    def _rank(self) -> None:
        """Scores change slowly, so it sorts the residents only after as many lookups as there are slots."""
        if self.hits + self.misses - self._ranked_at >= self.capacity:
            for pool in self._pools.values():
                pool.ranking = deque(sorted(pool.ranking, key=self._policy.score))
            self._ranked_at = self.hits + self.misses

    def _sort_misses(
        self, layer: int, counts: Mapping[int, int], rows: int
    ) -> tuple[deque[ExpertId], list[int]]:
        """Returns the experts to load, hottest first, and those to compute cold."""
        policy, queue, cold = self._policy, deque[ExpertId](), []
        self._rank()
        victims = self._victims(layer, counts)
        admitting = not policy.is_bulk(rows)
        misses = [(layer, expert) for expert in counts if expert not in self._slots[layer]]
        if any(self._placed):
            self.inherited.update(key for key in misses if key[1] not in self._placed[layer])
        for key in sorted(misses, key=policy.score, reverse=True):
            # A lost worker's experts come all at once, and loading them all would pause every stream.
            if key in self.inherited and self.has_room(key) and self._mover.computes_cold(counts[key[1]]):
                self.wanted.add(key)
                cold.append(key[1])
                continue
            if full := len(queue) >= len(self._pool_of[layer].free):
                admitting = admitting and policy.prefers(key, next(victims, key))
            if not full or admitting or not self._mover.computes_cold(counts[key[1]]):
                queue.append(key)
            else:
                cold.append(key[1])
        return queue, cold

    def _victims(self, layer: int, needed: Container[int], among: int | None = None) -> Iterator[ExpertId]:
        coldest = islice(self._pool_of[layer].ranking, among)
        return (key for key in coldest if key[0] != layer or key[1] not in needed)

    def _make_room(self, layer: int, in_use: list[int], among: int) -> bool:
        """If the few coldest are in use, it is better to wait for them than to evict a warmer one."""
        pool = self._pool_of[layer]
        if not pool.free and (victim := next(self._victims(layer, in_use, among), None)):
            pool.ranking.remove(victim)
            self._evict(victim, counted=True)
        return bool(pool.free)

    def _start(self, key: ExpertId) -> PendingLoad:
        free = self._pool_of[key[0]].free
        load = PendingLoad(key, free[0], self._mover.load(key, free[0]))
        heapq.heappop(free)
        return load

    def _finish_wave(self, loads: deque[PendingLoad], *, more: bool) -> list[ExpertId]:
        """If there are `more` to start, half of the loads go on while the others are computed."""
        began = time.perf_counter()
        count = -(-len(loads) // 2) if more else len(loads)
        finished = [self._finish(loads, counted=True) for _ in range(count)]
        self.stalled_seconds += time.perf_counter() - began
        return finished

    def _finish(self, loads: deque[PendingLoad], *, counted: bool) -> ExpertId:
        """Waits for the oldest load, and makes its expert resident."""
        key, slot, done = loads[0]
        done.result()
        self._mover.install(key, slot)
        loads.popleft()
        self._slots[key[0]][key[1]] = slot
        self.version += 1
        self._add_to_ranking(key)
        if counted:
            self.loaded_bytes += self._expert_bytes[key[0]]
        return key

    def _add_to_ranking(self, key: ExpertId) -> None:
        bisect.insort(self._pool_of[key[0]].ranking, key, key=self._policy.score)

    def _abandon(self, loads: deque[PendingLoad]) -> None:
        """Frees the slots of loads that a failure cut short, once nothing writes to them any more."""
        for load in loads:
            wait([load.done])
            heapq.heappush(self._pool_of[load.key[0]].free, load.slot)

    def _evict(self, key: ExpertId, *, counted: bool) -> None:
        heapq.heappush(self._pool_of[key[0]].free, self._slots[key[0]].pop(key[1]))
        self._mover.remove(key)
        self.version += 1
        if counted:
            self.evictions += 1
