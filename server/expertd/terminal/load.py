"""Puts load on any server that streams text completions, and times each token."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from expertd_client import AsyncClient, Usage

TOPICS = [
    "Explain how a compiler turns source code into machine code.",
    "Write a story about a lighthouse keeper who finds a map.",
    "Describe the causes of the French Revolution.",
    "Write a Python function that merges two sorted lists.",
    "Prove that there are infinitely many primes.",
    "Give a recipe for lentil soup.",
    "Explica cómo funciona la fotosíntesis.",
    "Compare renting a home with buying one.",
    "Write a poem about the first snow.",
    "Plan three days of sightseeing in Kyoto.",
    "Write an SQL query that finds each customer's latest order.",
    "Erkläre die Regeln des Schachspiels.",
    "Describe how vaccines train the immune system.",
    "Draft a letter that asks a landlord to mend the heating.",
    "Explain the offside rule in football.",
    "Describe the life of a star like the Sun.",
]


class Trace(NamedTuple):
    started: float
    arrivals: list[float]  # of each chunk with text. A token that is only part of a character has none.
    ended: float
    usage: Usage | None


@dataclass(frozen=True)
class Run:
    traces: list[Trace]

    @property
    def seconds(self) -> float:
        return max(trace.ended for trace in self.traces) - min(trace.started for trace in self.traces)

    @property
    def prompt_tokens(self) -> int:
        return sum(trace.usage.prompt_tokens for trace in self.traces if trace.usage)

    @property
    def completion_tokens(self) -> int:
        return sum(one.usage.completion_tokens if one.usage else len(one.arrivals) for one in self.traces)

    @property
    def first_token_waits(self) -> list[float]:
        return [trace.arrivals[0] - trace.started for trace in self.traces if trace.arrivals]

    @property
    def inter_token_latencies(self) -> list[float]:
        return [later - earlier for one in self.traces for earlier, later in itertools.pairwise(one.arrivals)]

    def decode_rate(self, streams: int) -> float | None:
        """Returns the decode throughput in tokens/s, counted only while `streams` streams all decode."""
        decoded = [trace.arrivals for trace in self.traces if len(trace.arrivals) > 1]
        changes = ((times, [1] + [0] * (len(times) - 2) + [-1]) for times in decoded)
        events = sorted(event for times, steps in changes for event in zip(times, steps, strict=True))
        decoding, tokens, seconds = 0, 0, 0.0
        for (moment, change), (following, _) in itertools.pairwise(events):
            decoding += change
            if decoding >= streams:
                tokens, seconds = tokens + 1, seconds + following - moment
        return tokens / seconds if seconds else None


def prompts(count: int, words: int = 0, first_topic: int = 0) -> list[str]:
    """Returns varied prompts with random starts, so that no prefix cache helps."""

    def prompt(topic: int) -> str:
        others = " ".join(TOPICS[(topic + step) % len(TOPICS)] for step in range(1, len(TOPICS))).split()
        own = TOPICS[topic % len(TOPICS)].split()
        padding = itertools.islice(itertools.cycle(others), max(words - len(own), 0))
        return " ".join([f"{secrets.randbelow(10**5)}.", *padding, *own]) + "\n"

    return [prompt(first_topic + number) for number in range(count)]


async def run(
    client: AsyncClient,
    prompts: Sequence[str | list[int]],
    streams: int,
    max_tokens: int,
    model: str | None = None,
    on_answer: Callable[[], None] = lambda: None,
) -> Run:
    """Keeps that many requests open until the prompts run out. Every answer is greedy, and of full length."""
    waiting = iter(prompts)
    traces = []
    extra = {"cache_prompt": False}  # llama-server's own prefix cache

    async def stream() -> None:
        for prompt in waiting:
            started, arrivals, usage = time.perf_counter(), [], None
            async with await client.complete_stream(
                prompt, model=model, max_tokens=max_tokens, temperature=0, ignore_eos=True, extra_body=extra
            ) as chunks:
                async for chunk in chunks:
                    if chunk.text:
                        arrivals.append(time.perf_counter())
                    usage = chunk.usage or usage
            traces.append(Trace(started, arrivals, time.perf_counter(), usage))
            on_answer()

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(streams):
                tasks.create_task(stream())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return Run(traces)
