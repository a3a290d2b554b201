"""Idle offload on a GPU. One absent expert costs its layer a host wait, so all leave and return together."""

import time

import numpy as np

from expertd.hardware.host import free_memory
from expertd.worker.compute import ExpertExecutor
from expertd.worker.idle import IdleOffloader
from expertd.worker.offload.device_cache import DeviceCache
from expertd.worker.offload.mover import TableMover
from expertd.worker.offload.slabs import SLAB_BYTES
from expertd_kernels import Host

_SPARE_HOST_BYTES = 1 << 30  # Other programs may have taken the RAM that was free when the plan was made.


class DeviceIdleOffloader(IdleOffloader):
    _cache: DeviceCache

    def __init__(
        self, cache: DeviceCache, mover: TableMover, executor: ExpertExecutor, timeout: float
    ) -> None:
        super().__init__(cache, executor, timeout)
        self._mover = mover

    def _offload(self, idle: Host) -> None:
        """Goes a slab at a time, and stops when work comes."""
        cache, executor = self._cache, self._executor
        if not cache or not idle.all():
            return
        with cache.lock:
            if not self.usage.is_current(executor.totals()[1]).all():
                return
            executor.on_work = self._bring_back
            keys = sorted(cache, key=cache.__getitem__)
        count = max(SLAB_BYTES // self._mover.slots.pools[-1].size, 1)
        for first in range(0, len(keys), count):
            evict = cache.offload_to_host if free_memory() > _SPARE_HOST_BYTES else cache.offload
            with cache.lock:
                if executor.on_work is None:
                    return
                leaving = [key for key in keys[first : first + count] if key in cache]
                self.offloaded.update(leaving)
                evict(leaving)
            cache.lock.give_way()

    def _bring_back(self) -> None:
        """Queues the copies of those in pinned memory. Housekeeping reads the others from the checkpoint."""
        keys = sorted(self.offloaded)
        self._cache.fill([key for key in keys if key in self._mover.pinned])
        self.usage.touch(np.array(keys, int).reshape(-1, 2), time.monotonic())
        self.offloaded.clear()
        self._executor.on_work = None
