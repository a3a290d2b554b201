"""Starts a server for a benchmark, and stops it afterwards."""

import contextlib
import socket
import statistics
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


def command(name: str, *arguments: str) -> list[str]:
    """Decode is measured without speculation, unless the arguments ask for it."""
    plain = ["--speculate=off"] if name in ("serve", "router") else []
    return [sys.executable, "-m", "expertd", name, *plain, *arguments]


def expertd(model: str, *arguments: str) -> list[str]:
    return command("serve", model, *arguments)


@contextlib.contextmanager
def started(arguments: Sequence[str]) -> Iterator[psutil.Popen]:
    """Its output is shown only if it ends too soon."""
    with tempfile.NamedTemporaryFile() as log:
        process = psutil.Popen(arguments, stdout=log, stderr=log)
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()
            else:
                print(f"{' '.join(arguments)} ended:\n{Path(log.name).read_text()}", file=sys.stderr)
            process.wait()


@contextlib.contextmanager
def running(arguments: Sequence[str], host: str = "127.0.0.1") -> Iterator[Running]:
    """The command must take --port, and answer /health with 200 once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, began = f"http://{host}:{port}", time.monotonic()
    with started([*arguments, "--port", str(port)]) as process, httpx.Client(trust_env=False) as client:
        while True:
            if process.poll() is not None:
                sys.exit(1)
            with contextlib.suppress(httpx.TransportError):
                if client.get(f"{url}/health").is_success:
                    break
            time.sleep(0.2)
        yield Running(url, process, time.monotonic() - began)


def spread(rates: Sequence[float]) -> str:
    return f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"


def processor() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return names[0].partition(": ")[2] if names else "an unnamed processor"
