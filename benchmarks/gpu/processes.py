"""`expertd` processes on the checked device. They write to the stage's log."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import httpx
from timing import DEVICE

from tests.support.waiting import wait_for


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def expertd(command: str, *arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    start = [sys.executable, "-m", "expertd", command, "--kernels=triton", "--log-level=info"]
    with subprocess.Popen([*start, *map(str, arguments)]) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def serving(model: Path, *options: str) -> Iterator[str]:
    """Gives the server's URL once it is ready. Its one worker is inside the router."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with expertd("serve", model, f"--port={port}", f"--devices={DEVICE}", "--workers=0", *options) as process:

        def is_ready() -> bool:
            assert process.poll() is None, "the server ended before it was ready"
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{url}/health", trust_env=False).is_success
            return False

        wait_for(is_ready, 3600)
        yield url
