"""Measures --speculate auto against off over HTTP, turn about, and checks that their answers are equal."""

import argparse
import asyncio
import contextlib
import shlex
import statistics
import sys
import time
from typing import NamedTuple

from servers import MODEL, expertd, processor, running, spread

from expertd.hardware.host import usable_cores
from expertd.terminal.load import TOPICS, Run, Trace
from expertd_client import AsyncClient, Client, Completion

CODE = '''def merge_intervals(intervals):
    """Merges the intervals that overlap, and returns them in order."""
    if not intervals:
        return []
    ordered = sorted(intervals, key=lambda interval: interval[0])
    result = [list(ordered[0])]
    for start, end in ordered[1:]:
        if start > end:
            raise ValueError(f"the interval from {start} to {end} is reversed")
        if start <= result[-1][1]:
            result[-1][1] = max(result[-1][1], end)
        else:
            result.append([start, end])
    return [tuple(interval) for interval in result]
'''
TEXT = (
    "The ferry to the island leaves the north pier at seven each morning, and returns before dusk. "
    "Passengers who bring bicycles must board first and tie them to the rail on the lower deck. In winter "
    "the crossing is often cancelled, because the harbour on the far side has no shelter from westerly "
    "gales. Tickets are sold in the bakery, which also keeps parcels for the eleven families who still "
    "live there all year. The captain asks that nobody feed the gulls."
)


class Workload(NamedTuple):
    questions: list[str]  # that are asked at once
    max_tokens: int
    temperature: float = 0


def workloads(turn: int) -> dict[str, Workload]:
    """Prose has another topic in each round."""
    topic = TOPICS[[1, 2, 7, 12, 15, 0, 14][turn % 7]]
    rename = "Rename the variable `result` to `merged` in this function, and give the whole function again."
    return {
        "Copy": Workload(
            [f"```python\n{CODE}```\n\nCopy the code above, without any change or comment."], 144
        ),
        "Edit": Workload([f"{rename}\n\n```python\n{CODE}```"], 192),
        "Loose copy": Workload([f"Repeat this text exactly.\n\n{TEXT}"], 128),  # Granite rewords it
        "Prose": Workload([topic], 128),
        "Prose, temperature 0.8": Workload([topic], 128, 0.8),
        "16 streams": Workload(TOPICS, 48),
    }


async def answer(client: AsyncClient, question: str, work: Workload) -> tuple[Completion, Trace]:
    started, chunks, arrivals = time.perf_counter(), [], []
    async with await client.chat_stream(
        question,
        max_tokens=work.max_tokens,
        temperature=work.temperature,
        seed=1,
        logprobs=1,
        return_token_ids=True,
    ) as stream:
        async for chunk in stream:
            chunks.append(chunk)
            arrivals += [time.perf_counter() for choice in chunk.choices for _ in choice.token_ids or ()]
    return Completion.join(chunks), Trace(started, arrivals, time.perf_counter(), None)


async def measure(url: str, work: Workload) -> tuple[object, float]:
    """The answers, and the tokens a second while every stream is decoding."""
    async with AsyncClient(url, timeout=900, retries=0) as client:
        results = await asyncio.gather(*(answer(client, question, work) for question in work.questions))
    rate = Run([trace for _, trace in results]).decode_rate(len(results))
    return [completion.choices for completion, _ in results], rate or float("nan")


def drafts(url: str) -> tuple[int, int]:
    with Client(url) as client:
        (router,) = client.cluster().routers
    return router.drafted_tokens, router.accepted_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--args", default="--workers 2", help="options for expertd serve")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    modes = ["off", "auto"]
    rates: dict[str, dict[str, list[float]]] = {name: {mode: [] for mode in modes} for name in workloads(0)}
    drafted, accepted = dict.fromkeys(rates, 0), dict.fromkeys(rates, 0)
    with contextlib.ExitStack() as stack:
        serve = expertd(options.model, *shlex.split(options.args))
        urls = {mode: stack.enter_context(running([*serve, f"--speculate={mode}"])).url for mode in modes}
        for url in urls.values():
            asyncio.run(measure(url, Workload(TOPICS[:4], 8)))
        for turn in range(options.rounds):
            for name, work in workloads(turn).items():
                answers, before = {}, drafts(urls["auto"])
                for mode in modes[:: -1 if turn % 2 else 1]:
                    answers[mode], rate = asyncio.run(measure(urls[mode], work))
                    rates[name][mode].append(rate)
                if answers["auto"] != answers["off"]:
                    sys.exit(f"{name}: speculation changed a token or a log-probability")
                after = drafts(urls["auto"])
                drafted[name] += after[0] - before[0]
                accepted[name] += after[1] - before[1]
            print(f"round {turn + 1} of {options.rounds} done", file=sys.stderr)

    print(f"{processor()}, {usable_cores()} cores; medians of {options.rounds} rounds, in tokens/s")
    print("All tokens and log-probabilities are equal.\n")
    print(f"| | off | auto | auto / off | Accepted of drafted |\n{'|---' * 5}|")
    for name, by_mode in rates.items():
        off, auto = by_mode.values()
        ratio = statistics.median(ours / plain for ours, plain in zip(auto, off, strict=True))
        cells = [name, spread(off), spread(auto), f"{ratio:.2f}x", f"{accepted[name]} of {drafted[name]}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
