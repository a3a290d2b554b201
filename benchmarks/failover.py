"""Strikes a process under four streams, and prints the longest pause and the time to recover."""

import argparse
import contextlib
import itertools
import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from servers import MODEL, expertd, processor, running

from expertd.terminal.load import TOPICS
from expertd_client import Choice, Client, ExpertdError

STREAMS, TOKENS, STRIKE_AT = 4, 40, 10


class Fault(NamedTuple):
    victims: str
    signal: int
    wake_after: float = 0


FAULTS = {
    "None": None,
    "SIGKILL of a worker": Fault("workers", signal.SIGKILL),
    "SIGTERM of a worker": Fault("workers", signal.SIGTERM),
    "SIGSTOP of a worker": Fault("workers", signal.SIGSTOP),
    "SIGSTOP of a worker, and SIGCONT after 6 s": Fault("workers", signal.SIGSTOP, 6),
    "SIGKILL of the router": Fault("routers", signal.SIGKILL),
}


def wait_until_whole(client: Client, gone: int | None) -> float:
    while True:
        with contextlib.suppress(ExpertdError):
            workers = [w for w in client.cluster().workers if w.state == "ready" and w.pid != gone]
            if [w.resident_experts == w.experts for w in workers] == [True, True]:
                return time.perf_counter()
        time.sleep(0.25)


def trial(client: Client, fault: Fault | None) -> tuple[list[list[Choice]], list[float], float]:
    """The answers, the gaps between tokens, and the seconds from the last signal until all are back."""
    arrivals: list[list[float]] = [[] for _ in range(STREAMS)]

    def stream(number: int) -> list[Choice]:
        choices = []
        for chunk in client.complete_stream(
            TOPICS[number], seed=1, max_tokens=TOKENS, logprobs=1, ignore_eos=True
        ):
            arrivals[number].append(time.perf_counter())
            choices += chunk.choices
        return choices

    with ThreadPoolExecutor(STREAMS) as threads:
        answers, recovery = threads.map(stream, range(STREAMS)), 0.0
        if fault:
            pid = getattr(client.cluster(), fault.victims)[0].pid
            while len(arrivals[0]) < STRIKE_AT:
                time.sleep(0.01)
            os.kill(pid, fault.signal)
            if fault.wake_after:
                time.sleep(fault.wake_after)
                os.kill(pid, signal.SIGCONT)
            struck = time.perf_counter()
            time.sleep(0.2)
            recovery = wait_until_whole(client, None if fault.wake_after else pid) - struck
        choices = list(answers)
    return (
        choices,
        [b - a for times in arrivals for a, b in itertools.pairwise(times[STRIKE_AT // 2 :])],
        recovery,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    with (
        running(expertd(parser.parse_args().model, "--workers=2")) as server,
        Client(server.url, retries=0) as client,
    ):
        print(
            f"{processor()}\n\n| Fault | Usual gap | Longest | Whole again after | Same bits |\n"
            + "|---" * 5
            + "|"
        )
        expected = trial(client, None)[0]
        for name, fault in FAULTS.items():
            answers, gaps, recovery = trial(client, fault)
            pauses = f"{statistics.median(gaps):.2f} s | {max(gaps):.2f} s"
            print(f"| {name} | {pauses} | {recovery:.0f} s | {'yes' if answers == expected else 'NO'} |")


if __name__ == "__main__":
    main()
