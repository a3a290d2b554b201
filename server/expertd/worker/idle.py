"""Idle offload: evicts the experts that have had no row for too long, and brings them back with work."""

import threading
import time

from expertd.weights.experts import ExpertId
from expertd.worker.compute import ExpertExecutor
from expertd.worker.offload.cache import ExpertCache
from expertd.worker.usage import ExpertUsage
from expertd_kernels import Host


class IdleOffloader:
    def __init__(self, cache: ExpertCache, executor: ExpertExecutor, timeout: float) -> None:
        """A `timeout` of 0 offloads nothing."""
        self.usage = ExpertUsage(executor.totals()[1].shape, time.monotonic())
        self.offloaded: set[ExpertId] = set()  # a new placement does not load these again
        self.work_came = threading.Event()  # after all were idle
        self._cache, self._executor, self._timeout = cache, executor, timeout

    def run(self, now: float) -> None:
        self.usage.update(self._executor.totals()[1], now)
        if self._timeout:
            self._offload(self.usage.last_used <= now - self._timeout)

    def forget_all_but(self, placed: frozenset[ExpertId]) -> None:
        self.offloaded &= placed

    def _offload(self, idle: Host) -> None:
        cache = self._cache
        if any(idle[key] for key in cache):
            with cache.lock:
                idle &= self.usage.is_current(self._executor.totals()[1])
                evicted = [key for key in cache if idle[key]]
                self.offloaded.update(evicted)
                cache.offload(evicted)
                if not cache:
                    self._executor.on_work = self._bring_back

    def _bring_back(self) -> None:
        """Housekeeping loads them all, which is quicker than one miss after another."""
        self._cache.wanted |= self.offloaded
        self._executor.on_work = None
        self.work_came.set()
