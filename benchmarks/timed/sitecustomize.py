"""On the path of a server's processes, it times the router's calls. SIGUSR1 writes the times to a file."""

import json
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from expertd.router.dispatch.dispatcher import Dispatcher, PendingCall
from expertd_kernels.cpu import CpuKernels

KERNELS = "embed linear linear_add linear_heads normalize activate attend convolve scan gate dense_expert"
calls: list[tuple[float, float, str]] = []


def time_method(owner: type, name: str) -> None:
    method: Callable[..., Any] = getattr(owner, name)

    def call(*arguments: Any) -> Any:
        began, result = time.perf_counter(), method(*arguments)
        calls.append((began, time.perf_counter(), name))
        return result

    setattr(owner, name, call)


def write(*_: object) -> None:
    part = Path(os.environ["TIMED_FOLDER"], f"{os.getpid()}.part")
    part.write_text(json.dumps(calls))
    part.rename(part.with_suffix(".json"))


for kernel in KERNELS.split():
    time_method(CpuKernels, kernel)
time_method(Dispatcher, "submit")
time_method(PendingCall, "result")
signal.signal(signal.SIGUSR1, write)
