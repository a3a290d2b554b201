"""What a CPU worker shares with the native loops that answer its shm links."""

import threading
from typing import TYPE_CHECKING

import numpy as np

from expertd.runtime.watchdog import WatchedLock
from expertd.worker.offload.mover import HostMover

if TYPE_CHECKING:
    from expertd_kernels.cpu import CpuKernels, _native


class _LentLock(WatchedLock):
    """A native loop borrows it for each call, and is watched as any other holder is."""

    def __init__(self, native: "_native.CacheLock") -> None:
        super().__init__(native)
        self._native = native

    @property
    def holder(self) -> threading.Thread | None:
        if borrower := self._native.borrower:
            return next((thread for thread in threading.enumerate() if thread.ident == borrower), None)
        return super().holder

    @property
    def turns(self) -> int:
        return super().turns + self._native.borrowings


class NativeCalls:
    """They compute only experts that are resident, under the cache's `lock`."""

    def __init__(self, kernels: "CpuKernels", mover: HostMover) -> None:
        self.lock = _LentLock(lock := kernels.cache_lock())
        self.counts = np.zeros((*mover.resident.shape, 2), np.int64)  # each expert's calls and rows
        self._kernels = kernels
        self._residents = kernels.residents(lock, mover.tables, mover.resident, self.counts)

    def end(self, socket: int, epoch: int) -> "_native.WorkerEnd":
        return self._kernels.worker_end(socket, epoch, self._residents)
