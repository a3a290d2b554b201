"""The experts that are placed on this worker, and their loading."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from expertd.hardware.host import free_memory
from expertd.planner.slots import Slots
from expertd.runtime.watchdog import WatchedLock
from expertd.weights.experts import ExpertId
from expertd.worker.fetching.supply import ExpertSupply
from expertd.worker.idle import IdleOffloader
from expertd.worker.offload.cache import ExpertCache
from expertd.worker.offload.mover import TableMover

_STALE_ROUTING_SECONDS = 1.5  # until every router has heard of a new placement
_LOADED_AT_ONCE = 8  # between two calls
_PAGE_CACHE_SHARE = 0.9  # of free memory; the programs' own code needs some


class Placement(NamedTuple):
    version: int = 0  # it stays 0 until the worker is first warm
    experts: frozenset[ExpertId] = frozenset()


class ExpertShard:
    def __init__(
        self,
        cache: ExpertCache,
        mover: TableMover,
        idle: IdleOffloader,
        supply: ExpertSupply,
        neighbours: int,
    ) -> None:
        """`neighbours` counts the workers like it that share its host's memory, itself included."""
        self.placement = Placement()
        self.changing = WatchedLock()
        self._cache, self._mover, self._idle, self._supply = cache, mover, idle, supply
        self._neighbours = neighbours
        self._fitting_bytes = self._offloaded_bytes = 0
        self._evict_strays_at = math.inf

    def place(self, experts: Sequence[ExpertId]) -> None:
        """Holds as many of these as fit, and no others. Calls go on meanwhile."""
        placed = frozenset(experts)
        with self.changing:
            self._idle.forget_all_but(placed)
            self._supply.assign(placed)
            self._stock(experts)
            self._load(list(experts))
            self._stock(experts)  # A small disk now holds those that found no slot.
            if placed != self.placement.experts or not self.placement.version:
                self.placement = Placement(self.placement.version + 1, placed)
            self._evict_strays_at = time.monotonic() + _STALE_ROUTING_SECONDS

    def evict_strays(self, now: float) -> None:
        """Calls that were routed by the last placement may have loaded its experts again."""
        if now < self._evict_strays_at or not self.changing.acquire(blocking=False):
            return
        try:
            with self._cache.lock:
                self._evict_strays_at = math.inf
                self._cache.wanted &= self.placement.experts
                self._cache.inherited = set()
                self._cache.offload(self._cache.keys() - self.placement.experts)
            self._supply.assign(self.placement.experts)
        finally:
            self.changing.release()

    def restore(self) -> None:
        """Loads the placed experts that have room. Once all are resident, their pinned copies are freed."""
        if self._idle.offloaded or not self.changing.acquire(blocking=False):
            return
        try:
            absent = self.placement.experts.difference(self._cache)
            self._fill(_across_layers(filter(self._cache.has_room, absent)))
            if not absent and self._mover.pinned:
                self._pin([])
        finally:
            self.changing.release()

    def load_wanted(self) -> None:
        """Loads those that calls have gone without, and those that return from idleness."""
        if not self._cache.wanted or not self.changing.acquire(blocking=False):
            return
        try:
            with self._cache.lock:
                wanted, self._cache.wanted = self._cache.wanted, set()
            self._idle.offloaded -= wanted
            self._fill(_across_layers(wanted))
        finally:
            self.changing.release()

    def weigh_page_cache(self) -> None:
        """Finds its share of the memory that will be free once every worker has loaded its experts."""
        if page_cache := self._mover.page_cache:
            room, inherited = 0, self._cache.inherited.copy()
            offloaded = self._offloaded_bytes
            if inherited:
                offloaded = self._bytes_of(
                    _split_by_room([*self.placement.experts, *inherited], self._mover.slots)[1]
                )
            if offloaded:
                unloaded = max(self._fitting_bytes - self._cache.resident_bytes, 0)
                room = max(int(_PAGE_CACHE_SHARE * free_memory()) // self._neighbours - unloaded, 0)
            page_cache.room = room if room < offloaded else None

    def _bytes_of(self, keys: Iterable[ExpertId]) -> int:
        return sum(self._mover.slots.of_layer[layer].size for layer, _ in keys)

    def _stock(self, experts: Sequence[ExpertId]) -> None:
        self._supply.stock(key for key in experts if key not in self._cache)

    def _load(self, order: list[ExpertId]) -> None:
        cache, pinned = self._cache, self._mover.pinned
        if len(order) > cache.capacity:
            order = _across_layers(order)
        with cache.lock:
            cache.offload(cache.keys() - set(order))
            cache.expect(order)
        # Those that are resident keep their slots, and those that are pinned need not be read again.
        fitting, overflow = _split_by_room(sorted(order, key=lambda key: key not in cache), self._mover.slots)
        self._fitting_bytes, self._offloaded_bytes = self._bytes_of(fitting), self._bytes_of(overflow)
        self.weigh_page_cache()
        if overflow:
            self._pin(sorted(overflow, key=lambda key: key not in pinned) + fitting)
        else:
            self._pin([key for key in fitting if key in pinned and key not in cache])
        self._fill(order)

    def _pin(self, keys: Sequence[ExpertId]) -> None:
        pinning = self._mover.pin(keys)
        done = False
        while not done:
            with self._cache.lock:
                done = len(list(islice(pinning, _LOADED_AT_ONCE))) < _LOADED_AT_ONCE
            self._cache.lock.give_way()

    def _fill(self, order: Sequence[ExpertId]) -> None:
        cache = self._cache
        missing = [key for key in order if key not in cache and key not in self._idle.offloaded]
        keys, left, lookups = np.array(missing), filter(cache.has_room, missing), cache.hits + cache.misses
        # Every layer's call may wait for a batch, so once calls come, it loads one at a time.
        while some := list(islice(left, _LOADED_AT_ONCE if cache.hits + cache.misses == lookups else 1)):
            with self._supply.holding(some), cache.lock:
                self._idle.usage.touch(keys, time.monotonic())
                cache.fill(some)
            cache.lock.give_way()


def _across_layers(keys: Iterable[ExpertId]) -> list[ExpertId]:
    """If room runs out, every layer then has some."""
    return sorted(keys, key=lambda key: key[::-1])


def _split_by_room(order: Sequence[ExpertId], slots: Slots) -> tuple[list[ExpertId], list[ExpertId]]:
    """Those that will find a slot, if loaded in that order, and those that will not."""
    taken, fitting, overflow = Counter[int](), list[ExpertId](), list[ExpertId]()
    for key in order:
        pool = slots.of_layer[key[0]]
        taken[pool.size] += 1
        (fitting if taken[pool.size] <= len(pool.slots) else overflow).append(key)
    return fitting, overflow
