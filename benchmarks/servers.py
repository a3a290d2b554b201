"""Starts a server for a benchmark, and stops it afterwards."""

import contextlib
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Running(NamedTuple):
    url: str
    process: psutil.Process
    ready_seconds: float

    def pss(self) -> int:
        return sum(int(p.memory_full_info().pss) for p in [self.process, *self.process.children()])


def expertd(model: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "expertd", "serve", model, *arguments]


@contextlib.contextmanager
def running(command: Sequence[str]) -> Iterator[Running]:
    """The command must take --port, and answer /health with 200 once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, began = f"http://127.0.0.1:{port}", time.monotonic()
    with tempfile.NamedTemporaryFile() as log, httpx.Client(trust_env=False) as client:
        process = psutil.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while True:
                if process.poll() is not None:
                    sys.exit(f"{' '.join(command)} failed:\n{Path(log.name).read_text()}")
                with contextlib.suppress(httpx.TransportError):
                    if client.get(f"{url}/health").is_success:
                        break
                time.sleep(0.2)
            yield Running(url, process, time.monotonic() - began)
        finally:
            if process.poll() is None:
                process.terminate()
            process.wait()


def processor() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return names[0].partition(": ")[2] if names else "an unnamed processor"
