"""What the stages of `scripts/gpu_check.py` share."""

import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import torch

from tests.support.interpreter import mend_interpreter

DEVICE = os.environ.get("EXPERTD_TEST_DEVICE", "cuda:0")
REHEARSAL = DEVICE == "cpu"
if REHEARSAL:
    mend_interpreter()


def report(row: str, column: str, value: str) -> None:
    """Fills a cell of the check's table. A stage that shares the host is given no file for that."""
    print(f"{row}; {column}: {value}", flush=True)
    with Path(os.environ.get("GPU_CHECK_FIGURES", os.devnull)).open("a") as figures:
        print(json.dumps([row, column, value]), file=figures)


def wall_seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def seconds(work: Callable[[], object], repeats: int = 10) -> float:
    """The median time on the device, with a cold L2 cache.

    Clearing the cache also keeps the device busy while the host queues the work, so launches are not timed.
    It is cleared by reading, since written lines would have to be stored while the work runs.
    """
    if REHEARSAL:
        return wall_seconds(work)
    flush, times = torch.zeros(1 << 28, device=DEVICE), []
    for _ in range(repeats + 3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(3):
            flush.sum()
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return float(statistics.median(times[3:]))


class CardLimits(NamedTuple):
    bandwidth: float  # bytes a second that a copy reads and writes
    speed: float  # operations a second in a large bfloat16 product

    @classmethod
    def measure(cls) -> Self:
        side = 64 if REHEARSAL else 8192
        source = torch.randn(8 * side, side, dtype=torch.bfloat16, device=DEVICE)
        target, a, b = torch.empty_like(source), source[:side], source[-side:]
        copying, multiplying = seconds(lambda: target.copy_(source)), seconds(lambda: a @ b.T)
        return cls(2 * source.nbytes / copying, 2 * side**3 / multiplying)

    def least_seconds(self, nbytes: float, operations: float) -> float:
        return max(nbytes / self.bandwidth, operations / self.speed)
