"""Decode speed before and after a third worker joins: an equal one, and one that runs a fifth of the time."""

import argparse
import asyncio
import contextlib
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

import load
from servers import MODEL, expertd, processor, running

from expertd_client import Client

LISTEN = "127.0.0.1:17000"


def throttle(process: subprocess.Popen[bytes], over: threading.Event) -> None:
    while not over.wait(0.01):
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.04)
        process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def guest(client: Client, *, slow: bool) -> Iterator[None]:
    over = threading.Event()
    command = [sys.executable, "-m", "expertd", "worker", f"--join={LISTEN}", "--log-level=warning"]
    with subprocess.Popen(command) as process:
        if slow:
            threading.Thread(target=throttle, args=(process, over)).start()
        try:
            while [w.state == "ready" for w in client.cluster().workers] != [True] * 3:
                time.sleep(0.5)
            time.sleep(1)
            yield
        finally:
            over.set()
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    speeds: dict[str, list[float]] = {"none": [], "equal": [], "slow": []}
    shares: dict[str, list[list[int]]] = {kind: [] for kind in speeds}
    command = expertd(arguments.model, "--workers=2", f"--listen={LISTEN}")
    with running(command) as server, Client(server.url, retries=0) as client:
        for kind in list(speeds) * arguments.rounds:
            with contextlib.nullcontext() if kind == "none" else guest(client, slow=kind == "slow"):
                speeds[kind].append(asyncio.run(load.decode(server.url, 1, 64)))
                shares[kind].append([worker.experts for worker in client.cluster().workers])
    print(f"{processor()}\n\n| Third worker | Tokens/s | Experts on each, in each round |\n|---|---|---|")
    for kind, values in speeds.items():
        print(f"| {kind} | {statistics.median(values):.1f} | {shares[kind]} |")


if __name__ == "__main__":
    main()
