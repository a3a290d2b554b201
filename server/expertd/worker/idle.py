"""Idle offload: evicts the experts that have had no row for too long."""

import time

from expertd.weights.experts import ExpertId
from expertd.worker.compute import ExpertExecutor
from expertd.worker.offload.cache import ExpertCache
from expertd.worker.offload.mover import TableMover
from expertd.worker.usage import ExpertUsage


class IdleOffloader:
    def __init__(
        self, cache: ExpertCache, mover: TableMover, executor: ExpertExecutor, timeout: float
    ) -> None:
        """A `timeout` of 0 offloads nothing."""
        self.usage = ExpertUsage(executor.totals()[1].shape, time.monotonic())
        self.offloaded: set[ExpertId] = set()  # a new placement does not load these again
        self._cache, self._mover, self._executor, self._timeout = cache, mover, executor, timeout

    def run(self, now: float) -> None:
        cache = self._cache
        self.usage.update(self._executor.totals()[1], now)
        if not self._timeout:
            return
        idle = self.usage.last_used <= now - self._timeout
        if any(idle[key] for key in cache):
            with cache.lock:
                idle &= self.usage.is_current(self._executor.totals()[1])
                unused = {slot for key, slot in cache.items() if idle[key]}
                released = self._mover.releasable(unused, set(cache.values()) - unused)
                evicted = [key for key, slot in cache.items() if slot in released]
                self.offloaded.update(evicted)
                cache.offload(evicted)

    def forget_all_but(self, placed: frozenset[ExpertId]) -> None:
        self.offloaded &= placed
