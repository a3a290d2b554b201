"""Measures expertd and llama-server with one HTTP client, turn about, and prints medians and ratios."""

import argparse
import asyncio
import collections
import contextlib
import shlex
import statistics
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import load
from servers import MODEL, expertd, processor, running, spread

from expertd.hardware.host import usable_cores

Workload = Callable[[str], Awaitable[Sequence[float]]]  # it gives one rate for each of its columns


class Result(NamedTuple):
    rates: dict[str, list[float]]  # by column
    footprint: str

    def median(self, column: str) -> float:
        return statistics.median(self.rates[column])


def workloads(context: int | None) -> dict[tuple[str, ...], Workload]:
    if context:
        return {(f"Prefill, {context} tokens", "Decode after them"): lambda url: load.long(url, context)}
    return {
        ("Decode, 1 stream",): lambda url: asyncio.gather(load.decode(url, streams=1, tokens=64)),
        ("Prefill, 512 tokens",): lambda url: asyncio.gather(load.prefill(url)),
        ("Decode, 16 streams",): lambda url: asyncio.gather(load.decode(url, streams=16, tokens=24)),
    }


async def measure(workload: Workload, url: str) -> Sequence[float]:
    return await workload(url)


def turn_about(
    commands: dict[str, list[str]], works: dict[tuple[str, ...], Workload], rounds: int
) -> dict[str, Result]:
    rates: dict[str, dict[str, list[float]]] = {name: collections.defaultdict(list) for name in commands}
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(running(command)) for name, command in commands.items()}
        for server in servers.values():
            asyncio.run(load.decode(server.url, streams=4, tokens=8))
        before = {name: server.pss() for name, server in servers.items()}
        for turn in range(rounds):
            for some, workload in works.items():
                for name in list(servers)[:: -1 if turn % 2 else 1]:
                    for column, rate in zip(
                        some, asyncio.run(measure(workload, servers[name].url)), strict=True
                    ):
                        rates[name][column].append(rate)
            print(f"round {turn + 1} of {rounds} done", file=sys.stderr)
        return {
            name: Result(
                rates[name], f"{s.ready_seconds:.0f} s | {before[name] >> 20} to {s.pss() >> 20} MiB"
            )
            for name, s in servers.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", help="the program, built for this processor")
    parser.add_argument("--gguf", help="the same weights, converted for it")
    parser.add_argument(
        "--peer", action="append", default=[], help="a further server that takes llama-server's options"
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--args", action="append", help="options for expertd serve; repeat to compare several"
    )
    parser.add_argument("--context", type=int, help="measure one stream with a prompt this long instead")
    parser.add_argument("--one-stream", action="store_true", help="measure nothing but its decode")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--apart", action="store_true", help="one server at a time, if two do not fit")
    options = parser.parse_args()
    if bool(options.llama_server) != bool(options.gguf) or (options.peer and not options.gguf):
        parser.error("--llama-server and --gguf go together, and --peer needs them")

    commands = {
        f"expertd {a}": expertd(options.model, *shlex.split(a)) for a in options.args or ["--workers 2"]
    }
    if options.llama_server:
        settings = ["-m", options.gguf, "-t", str(usable_cores()), "-np", "16", "-c", "16384"]
        settings += ["-np", "1"] if options.context else []  # its slots share the context
        peers = {peer: [*shlex.split(peer), *settings] for peer in options.peer}
        commands = {"llama-server": [options.llama_server, *settings]} | peers | commands
    print(f"{processor()}, {usable_cores()} cores; medians of {options.rounds} rounds, in tokens/s")

    works = dict(list(workloads(options.context).items())[: 1 if options.one_stream else None])
    columns = [column for some in works for column in some]
    results: dict[str, Result] = {}
    for group in [{name: command} for name, command in commands.items()] if options.apart else [commands]:
        results |= turn_about(group, works, options.rounds)

    print(f"\n| | {' | '.join(columns)} | Ready in | PSS |\n{'|---' * (len(columns) + 3)}|")
    for name, (rates, footprint) in results.items():
        cells = map(spread, rates.values())
        print(f"| {name} | {' | '.join(cells)} | {footprint} |")
    base, *others = results
    for name in others:
        ratios = [results[name].median(column) / results[base].median(column) for column in columns]
        print(f"| {name} / {base} | {' | '.join(f'{ratio:.2f}x' for ratio in ratios)} | | |")


if __name__ == "__main__":
    main()
