"""Chooses a process's kernels."""

import os

from expertd import host
from expertd_kernels import Kernels
from expertd_kernels.cpu import CpuKernels


def load_kernels(threads: int | None, seat: int = 0) -> Kernels:
    """By default every process on a host has a thread for each core, since they mostly take turns.

    `seat` numbers those processes, so that their main threads are pinned to different cores.
    """
    cores = sorted(os.sched_getaffinity(0))
    threads = threads or host.usable_cores()
    first = seat % len(cores)
    pinned = cores[first:] + cores[:first] if threads == len(cores) else []
    return CpuKernels(threads, pinned)
