"""Decode speed and hit rate against --expert-memory, with a warm and a cold page cache.

Each server then takes a long prefill and 16 streams, for its peak memory and to compare its output.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import load
from matplotlib.figure import Figure
from servers import MODEL, expertd, processor, running

from expertd.runtime.sizes import parse_size
from expertd.terminal.load import TOPICS
from expertd.weights import hub
from expertd.weights.checkpoint import weight_files
from expertd_client import Client, Completion


@contextlib.contextmanager
def page_cache(files: list[Path], *, warm: bool) -> Iterator[None]:
    """Cold stays cold, as on a host with no RAM to spare: the files are evicted ten times a second."""
    over = threading.Event()

    def evict() -> None:
        while not over.wait(0.1):
            for path in files:
                with path.open() as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    if warm:
        for path in files:
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass
    else:
        threading.Thread(target=evict).start()
    try:
        yield
    finally:
        over.set()


def decode(url: str, turn: int, tokens: int) -> tuple[float, int, int]:
    """Tokens a second, and the hits and misses of the same steps. Each turn has another topic."""

    def counts() -> tuple[int, int]:
        workers = client.cluster().workers
        return sum(worker.hits for worker in workers), sum(worker.misses for worker in workers)

    with Client(url, retries=0) as client:
        before = counts()
        speed = asyncio.run(load.decode(url, streams=1, tokens=tokens, first_topic=turn))
        after = counts()
    return speed, after[0] - before[0], after[1] - before[1]


def stress(url: str) -> tuple[list[object], int]:
    """Tokens and log-probabilities, and the largest worker's peak resident set, mapped files included."""

    def ask(prompt: str | list[int]) -> Completion:
        return client.complete(
            prompt, seed=1, max_tokens=16, logprobs=1, ignore_eos=True, return_token_ids=True
        )

    with Client(url, retries=0) as client, ThreadPoolExecutor(17) as threads:
        answers = list(threads.map(ask, [*TOPICS, (load.TEXT_IDS * 3)[:2000]]))
        statuses = [Path(f"/proc/{worker.pid}/status").read_text() for worker in client.cluster().workers]
    return [answer.choices for answer in answers], max(
        int(s.partition("VmHWM:")[2].split()[0]) for s in statuses
    ) << 10


def plot(path: str, budgets: list[int], warm: list[float], cold: list[float], hit_rates: list[float]) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    speed, hits = figure.subplots(1, 2)
    speed.plot(budgets, warm, "o-", label="warm page cache")
    speed.plot(budgets, cold, "s--", label="cold page cache")
    speed.set(ylabel="Decode, tokens/s", ylim=(0, 1.15 * max(warm + cold)))
    speed.legend()
    hits.plot(budgets, hit_rates, "o-")
    hits.set(ylabel="Hit rate", ylim=(0, 1.05))
    for axes in (speed, hits):
        axes.set(xlabel="--expert-memory of each worker, MiB", xticks=budgets)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--budgets", default="144MiB,288MiB,576MiB,1152MiB", help="the last must hold every expert"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", default="offload.png")
    options = parser.parse_args()
    folder, budgets = hub.locate(options.model), list(map(parse_size, options.budgets.split(",")))
    files = [folder / name for name in weight_files(folder)]
    print(f"{processor()}; two workers; medians of {options.rounds} rounds, in tokens/s")

    with contextlib.ExitStack() as stack:
        commands = [
            expertd(options.model, "--workers=2", "--idle-offload=0", f"--expert-memory={b}") for b in budgets
        ]
        urls = [stack.enter_context(running(command)).url for command in commands]
        with page_cache(files, warm=True):
            _, *warm = [
                [decode(url, turn, 64 if turn else 16) for url in urls] for turn in range(options.rounds + 1)
            ]
            answers, peaks = zip(*map(stress, urls), strict=True)
        with page_cache(files, warm=False):
            cold = [[decode(url, turn, 16) for url in urls] for turn in range(options.rounds)]

    warm_speeds, cold_speeds = (
        [statistics.median(r[n][0] for r in rounds) for n in range(len(urls))] for rounds in (warm, cold)
    )
    hit_rates = [sum(r[n][1] for r in warm) / sum(r[n][1] + r[n][2] for r in warm) for n in range(len(urls))]
    print("\n| Budget | Warm | Of unlimited | Cold | Hit rate | Peak RSS over budget | Same bits |")
    print("|---" * 7 + "|")
    for n, budget in enumerate(budgets):
        speeds = f"{warm_speeds[n]:.1f} | {warm_speeds[n] / warm_speeds[-1]:.0%} | {cold_speeds[n]:.1f}"
        same = "yes" if answers[n] == answers[-1] else "NO"
        rest = f"{hit_rates[n]:.2f} | {(peaks[n] - budget) >> 20} MiB | {same}"
        print(f"| {budget >> 20} MiB | {speeds} | {rest} |")
    plot(options.plot, [budget >> 20 for budget in budgets], warm_speeds, cold_speeds, hit_rates)


if __name__ == "__main__":
    main()
