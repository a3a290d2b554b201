"""What the costliest requests do to the front end: its peak memory, and the wait for /health/live."""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from servers import processor

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.api.http import loads
from tests.support import agents
from tests.support.servers import Server

MAX_WAIT_SECONDS = 1.0


def measure(
    server: Server, name: str, path: str, content: bytes, headers: dict[str, str], count: int = 1
) -> float:
    """Prints a row, and returns the longest wait."""
    growth, longest = loads.growth_gauge(server.front), 0.0
    with ThreadPoolExecutor(1) as thread, httpx.Client(trust_env=False, timeout=60) as client:
        posts = thread.submit(loads.together, server, count, path, content, headers)
        while not posts.done():
            began = time.perf_counter()
            client.get(f"{server.url}/health/live").raise_for_status()
            longest = max(longest, time.perf_counter() - began)
            time.sleep(0.01)
    print(
        f"| {name} | {sorted(posts.result())} | {growth() // loads.MIB} MiB | {longest:.2f} s |", flush=True
    )
    return longest


def measure_all(server: Server, cases: dict[str, loads.Load]) -> list[float]:
    return [measure(server, name, load.path, load.content(), loads.JSON) for name, load in cases.items()]


def main() -> None:
    print(processor(), "| Request | Status | Growth | Longest wait |", "|---|---|---|---|", sep="\n")
    with tempfile.TemporaryDirectory() as folder, agents.server(Path(folder)) as server:
        waits = measure_all(server.ready(), loads.LANGUAGE)
    with loads.layer_server() as server:
        waits += measure_all(server.ready(), loads.TENSORS)
        gzipped = loads.gzip_bomb(), {"Content-Encoding": "gzip"}
        waits.append(measure(server, "eight gzip bombs", loads.INFER, *gzipped, count=8))
        headers, content = loads.large_tensor(60 * loads.MIB // 128, binary_output=False)
        waits.append(measure(server, "a 60 MiB tensor with JSON output", loads.INFER, content, headers))
    sys.exit(None if max(waits) < MAX_WAIT_SECONDS else "/health/live stalled")


if __name__ == "__main__":
    main()
