"""Measures a router and workers on hosts of their own: the bytes of a token, a slow link, and overlap."""

import argparse
import asyncio
import collections
import os

import load
from hosts import GIGABIT, Host, Network, bytes_moved, network, shape
from servers import MODEL, command, processor, running, spread, started


def pool(hosts: Network, model: str, workers: int, *options: str, pinned: bool) -> tuple[str, list[Host]]:
    """Gives the URL and the workers' hosts. If `pinned`, the workers have one core, and the rest another."""
    first, second = (
        ["taskset", "-c", str(core)] if pinned else [] for core in sorted(os.sched_getaffinity(0))[:2]
    )
    front, router, *others = (hosts.add(name) for name in ["api", "router", *["worker"] * workers])
    address = f"{router.address}:7000"
    routing = command("router", model, f"--listen={address}", f"--workers={workers}", *options)
    hosts.enter_context(started([*router.prefix, *first, *routing]))
    for host in others:
        hosts.enter_context(started([*host.prefix, *second, *command("worker", f"--join={address}")]))
    serving = [*front.prefix, *first, *command("api", f"--router={address}", f"--host={front.address}")]
    return hosts.enter_context(running(serving, front.address)).url, others


def wire(model: str) -> None:
    with network() as hosts:
        url, workers = pool(hosts, model, 2, "--replicas=0", pinned=False)
        asyncio.run(load.decode(url, streams=1, tokens=24))
        print("\n| With two workers | kB a token |\n|---|---|")
        for name, prompt, answer in [("Prefill, 512 tokens", 512, 1), ("Decode, 1 stream", 1, 200)]:
            before = sum(map(bytes_moved, workers))
            asyncio.run(load.answer(url, prompt, answer))
            print(
                f"| {name} | {(sum(map(bytes_moved, workers)) - before) / (prompt + answer - 1) / 1000:.0f} |"
            )


def speed(model: str, rounds: int) -> None:
    workloads = {
        "Prefill, 512 tokens": load.prefill,
        "Decode, 64 streams": lambda url: load.decode_many(url, streams=64, tokens=24),
        "Decode, 1 stream": lambda url: load.decode(url, streams=1, tokens=32),
    }
    rates: dict[str, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    with network() as hosts:
        pools = {way: pool(hosts, model, 1, f"--overlap={way}", pinned=True) for way in ("off", "auto")}
        for _ in range(4):  # in which it tries both ways
            asyncio.run(load.prefill(pools["auto"][0]))
        asyncio.run(workloads["Decode, 64 streams"](pools["auto"][0]))
        cases = [("off", None), ("off", GIGABIT), ("auto", None), ("auto", GIGABIT)]
        for turn in range(rounds):
            for column, workload in workloads.items():
                for way, rate in cases[:: -1 if turn % 2 else 1]:
                    url, (worker,) = pools[way]
                    shape(hosts, worker, rate)
                    rates[f"--overlap {way}, {rate or 'unshaped'}"][column].append(asyncio.run(workload(url)))
    print(f"\n| Tokens/s, one core each | {' | '.join(workloads)} |\n{'|---' * (len(workloads) + 1)}|")
    for name, columns in sorted(rates.items(), reverse=True):
        print(f"| {name} | {' | '.join(map(spread, columns.values()))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="0 measures only the bytes")
    options = parser.parse_args()
    print(processor())
    wire(options.model)
    if options.rounds:
        speed(options.model, options.rounds)


if __name__ == "__main__":
    main()
