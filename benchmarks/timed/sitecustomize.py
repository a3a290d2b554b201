"""On the path of a server's processes, it times their CPU kernels. SIGUSR1 writes the times to a file."""

import json
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from expertd_kernels.cpu import _native

calls: list[tuple[float, float, str]] = []
Processor = _native.Processor


def timed(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        began, result = time.perf_counter(), kernel(*arguments)
        calls.append((began, time.perf_counter(), name))
        return result

    return call


def timed_processor(*arguments: Any) -> SimpleNamespace:
    real = Processor(*arguments)
    return SimpleNamespace(**{name: timed(name, getattr(real, name)) for name in dir(real) if name[0] != "_"})


def write(*_: object) -> None:
    part = Path(os.environ["TIMED_FOLDER"], f"{os.getpid()}.part")
    part.write_text(json.dumps(calls))
    part.rename(part.with_suffix(".json"))


_native.Processor = timed_processor
signal.signal(signal.SIGUSR1, write)
