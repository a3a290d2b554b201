"""A GPU worker's expert cache, which keeps the copy engine, the kernels and the CPU busy together.

A miss that the policy does not admit is computed on the CPU, or streamed through a borrowed slot. Slots are
borrowed from the coldest residents, up to a limit, and are then reused. So streaming cannot flush the cache.
"""

import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice

from expertd.planner.slots import Slots, streaming_slots
from expertd.weights.experts import ExpertId
from expertd.worker.offload.cache import WINDOW, Compute, ExpertCache, PendingLoad
from expertd.worker.offload.device_mover import DeviceMover
from expertd.worker.offload.policy import EvictionPolicy
from expertd.worker.offload.rates import Miss

# A bulk call that needs this share of its layer's experts is likely to need all of the next layer's.
_DENSE = 0.75


class DeviceCache(ExpertCache):
    """Prefetches are the only loads that outlive the method that started them."""

    _mover: DeviceMover

    def __init__(
        self, slots: Slots, mover: DeviceMover, policy: EvictionPolicy, expert_bytes: Sequence[int]
    ) -> None:
        super().__init__(slots, mover, policy, expert_bytes)
        widest = max(table.shape.experts for table in mover.tables)
        self._max_borrowed = [streaming_slots(len(pool.slots), widest) for pool in slots.of_layer]
        # Each pool's experts in borrowed slots, oldest first. They are not ranked, and may still be loading.
        streamed = {pool: dict[ExpertId, None]() for pool in slots.pools}
        self._streamed = [streamed[pool] for pool in slots.of_layer]
        self._admitting: set[ExpertId] = set()  # on their way to stay, so they need no pinned copy
        self._prefetches: deque[PendingLoad] = deque()
        self._last_layer = -1

    def run(self, layer: int, counts: Mapping[int, int], rows: int, compute: Compute) -> None:
        """Queues all of the device's work first, so that it runs while the CPU computes its share."""
        ready = self._look_up(layer, counts, rows)
        prefetched = {load.key for load in self._prefetches}
        misses = [(layer, e) for e in counts if e not in self._slots[layer] and (layer, e) not in prefetched]
        admitted = self._admit(layer, misses, counts, rows)
        cold = self._cpu_share(misses, admitted, counts, rows)
        waiting = {(layer, expert) for expert in counts} - {(layer, miss.expert) for miss in cold}
        queue = deque(key for key in misses if key in waiting)
        looks_ahead = self._is_large_chunk(layer, counts, rows)
        most = self._max_borrowed[layer] if looks_ahead or prefetched else self._window(layer)
        loads, self._prefetches = self._prefetches, deque()
        try:
            while ready or queue or loads:
                while queue and self._free_slot(layer, waiting, None if queue[0] in admitted else most):
                    key = queue.popleft()
                    loads.append(self._start_load(key, admitted=key in admitted))
                if looks_ahead and not queue:  # before the kernels, or these copies would wait for them
                    self._prefetch(layer + 1, waiting, loads)
                    looks_ahead = False
                if ready:
                    compute(ready, [])
                    waiting.difference_update((layer, expert) for expert in ready)
                    ready = []
                else:
                    ready = [key[1] for key in self._finish_wave(loads, more=bool(queue)) if key in waiting]
        finally:
            self._abandon(loads)
        if cold:
            self._compute_cold(layer, cold, compute)

    def fill(self, keys: Sequence[ExpertId], *, counted: bool = True) -> None:
        self._abandon(self._prefetches)
        super().fill(keys, counted=counted)

    def offload(self, keys: Iterable[ExpertId], *, counted: bool = True) -> None:
        self._abandon(self._prefetches)
        super().offload(keys, counted=counted)

    def offload_to_host(self, keys: Sequence[ExpertId]) -> None:
        """Evicts these residents to pinned memory, as far as that has room."""
        for key in keys:
            self._mover.write_back(key, self[key])
        self.offload(keys)

    def _window(self, layer: int) -> int:
        """The slots that stay borrowed between prefills."""
        return min(WINDOW, self._max_borrowed[layer])

    def _admit(
        self, layer: int, misses: list[ExpertId], counts: Mapping[int, int], rows: int
    ) -> set[ExpertId]:
        """The misses that are to stay. After a prefill, decode's misses take back the slots it borrowed."""
        if not misses:
            return set()
        self._rank()
        policy, room = self._policy, len(self._pool_of[layer].free)
        hottest = sorted(misses, key=policy.score, reverse=True)
        if policy.is_bulk(rows):
            return set(hottest[:room])
        room += max(len(self._streamed[layer]) - self._window(layer), 0)
        rivals = zip(hottest[room:], self._victims(layer, counts), strict=False)
        return {*hottest[:room], *(key for key, victim in rivals if policy.prefers(key, victim))}

    def _cpu_share(
        self, misses: list[ExpertId], admitted: set[ExpertId], counts: Mapping[int, int], rows: int
    ) -> list[Miss]:
        mover, either, copied = self._mover, list[Miss](), list[Miss]()
        if not mover.rates or not mover.computes_cold(rows):
            return []
        for key in misses:
            has_choice = key not in admitted and mover.cpu_can_read(key)
            (either if has_choice else copied).append(Miss(key[1], counts[key[1]], key in mover.pinned))
        return mover.rates.cpu_share(either, copied)

    def _compute_cold(self, layer: int, cold: list[Miss], compute: Compute) -> None:
        assert self._mover.rates
        for miss in cold:
            self._mover.show_to_cpu((layer, miss.expert))
        began = time.perf_counter()
        compute([], [miss.expert for miss in cold])
        self._mover.rates.observe(cold, time.perf_counter() - began)

    def _is_large_chunk(self, layer: int, counts: Mapping[int, int], rows: int) -> bool:
        """Whether the next call is likely to copy nearly all that the next layer lacks."""
        is_repeated = layer == self._last_layer  # as the calls of a layer that is served alone are
        self._last_layer = layer
        if is_repeated or layer + 1 == len(self._placed) or self._mover.computes_cold(rows):
            return False
        return self._policy.is_bulk(rows) and len(counts) >= _DENSE * len(self._placed[layer])

    def _prefetch(self, layer: int, waiting: set[ExpertId], loads: Iterable[PendingLoad]) -> None:
        keys = [(layer, expert) for expert in self._placed[layer]]
        needed, loading = waiting.union(keys), {load.key for load in loads}
        for key in keys:
            if key not in self and key not in loading:
                if not self._free_slot(layer, needed, self._max_borrowed[layer]):
                    return
                self._prefetches.append(self._start_load(key, admitted=False))

    def _free_slot(self, layer: int, needed: set[ExpertId], most_borrowed: int | None) -> bool:
        """Evicts one that is not needed, if it can. An expert that is to stay has no `most_borrowed`."""
        pool, streamed = self._pool_of[layer], self._streamed[layer]
        if pool.free:
            return True
        spent = next((key for key in streamed if key not in needed and key in self), None)
        if most_borrowed is None:
            among = 0 if spent and len(streamed) > self._window(layer) else len(pool.ranking)
        else:  # If the coldest are needed, it is better to wait for them than to evict a warmer one.
            among = 0 if spent else max(most_borrowed - len(streamed), 0)
        if victim := next((key for key in islice(pool.ranking, among) if key not in needed), None):
            pool.ranking.remove(victim)
            self._mover.write_back(
                victim, self[victim], expendable=chain(self._admitting, reversed(pool.ranking))
            )
            self._evict(victim, counted=True)
        elif spent:
            self._evict(spent, counted=True)
        return bool(pool.free)

    def _start_load(self, key: ExpertId, *, admitted: bool) -> PendingLoad:
        load = self._start(key)
        if admitted:
            self._admitting.add(key)
        else:
            self._streamed[key[0]][key] = None
        return load

    def _add_to_ranking(self, key: ExpertId) -> None:
        self._admitting.discard(key)
        if key not in self._streamed[key[0]]:
            super()._add_to_ranking(key)

    def _abandon(self, loads: deque[PendingLoad]) -> None:
        for load in loads:
            load.done.cancel()
            self._admitting.discard(load.key)
            self._streamed[load.key[0]].pop(load.key, None)
        super()._abandon(loads)
        loads.clear()

    def _evict(self, key: ExpertId, *, counted: bool) -> None:
        self._streamed[key[0]].pop(key, None)
        super()._evict(key, counted=counted)
