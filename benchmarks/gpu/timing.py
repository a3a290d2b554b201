"""What the stages of `scripts/gpu_check.py` share."""

import os
import statistics
import time
from collections.abc import Callable

import torch

DEVICE = os.environ.get("EXPERTD_TEST_DEVICE", "cuda:0")
REHEARSAL = DEVICE == "cpu"


def seconds(work: Callable[[], object], repeats: int = 20) -> float:
    """The median time on the device, with a cold L2 cache.

    Clearing the cache also keeps the device busy while the host queues the work, so launches are not timed.
    """
    if REHEARSAL:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
    flush, times = torch.empty(1 << 30, dtype=torch.uint8, device=DEVICE), []
    for _ in range(repeats + 3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(3):
            flush.zero_()
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return float(statistics.median(times[3:]))
