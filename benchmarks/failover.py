"""Strikes a process under four streams, and prints the longest pause and the time until the pool is whole."""

import argparse
import contextlib
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import load
from servers import MODEL, expertd, processor, running

from expertd_client import Choice, Client, ExpertdError

STREAMS, TOKENS, STRIKE_AT = 4, 40, 10
FAULTS = {
    "None": None,
    "SIGKILL of a worker": ("workers", signal.SIGKILL),
    "SIGSTOP of a worker": ("workers", signal.SIGSTOP),
    "SIGKILL of the router": ("routers", signal.SIGKILL),
}


def wait_until_whole(client: Client) -> float:
    while True:
        with contextlib.suppress(ExpertdError):
            if [w.state == "ready" and w.resident_experts == w.experts for w in client.cluster().workers] == [
                True
            ] * 2:
                return time.perf_counter()
        time.sleep(0.25)


def trial(client: Client, fault: tuple[str, int] | None) -> tuple[list[list[Choice]], float, float]:
    """The answers, the longest pause, and the seconds until the pool is whole: from SIGCONT, if frozen."""
    arrivals: list[list[float]] = [[] for _ in range(STREAMS)]

    def stream(number: int) -> list[Choice]:
        choices = []
        for chunk in client.complete_stream(
            load.TOPICS[number], seed=1, max_tokens=TOKENS, logprobs=1, ignore_eos=True
        ):
            arrivals[number].append(time.perf_counter())
            choices += chunk.choices
        return choices

    with ThreadPoolExecutor(STREAMS) as threads:
        answers, recovery = threads.map(stream, range(STREAMS)), 0.0
        if fault:
            pid = getattr(client.cluster(), fault[0])[0].pid
            while len(arrivals[0]) < STRIKE_AT:
                time.sleep(0.01)
            os.kill(pid, fault[1])
            if fault[1] == signal.SIGSTOP:
                time.sleep(6)
                os.kill(pid, signal.SIGCONT)
            struck = time.perf_counter()
            time.sleep(0.2)
            recovery = wait_until_whole(client) - struck
        choices = list(answers)
    return choices, max(b - a for times in arrivals for a, b in itertools.pairwise(times)), recovery


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    with running(expertd(parser.parse_args().model, "--workers=2")) as server, Client(server.url) as client:
        print(
            f"{processor()}\n\n| Fault | Longest pause | Whole again after | Same bits |\n" + "|---" * 4 + "|"
        )
        expected = trial(client, None)[0]
        for name, fault in FAULTS.items():
            answers, pause, recovery = trial(client, fault)
            print(f"| {name} | {pause:.1f} s | {recovery:.0f} s | {'yes' if answers == expected else 'NO'} |")


if __name__ == "__main__":
    main()
