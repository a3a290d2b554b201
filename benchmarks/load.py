"""The HTTP client that measures every server. All figures are tokens a second."""

import asyncio
import itertools
import json
import time
from pathlib import Path

import httpx

REFERENCE = json.loads((Path(__file__).parent.parent / "tests/data/granite-reference.json").read_text())
TEXT_IDS = [token for case in REFERENCE["cases"] for token in case["greedy_ids"]]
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
# No two prompts start alike, so no prefix cache helps. llama-server's is also turned off.
_serial = itertools.count(1000)
_SETTINGS = {"temperature": 0, "ignore_eos": True, "cache_prompt": False}


def _client(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=900, trust_env=False)


async def prefill(url: str, tokens: int = 512) -> float:
    """The prompt's length over the time to a one-token answer."""
    prompt = [next(_serial), *itertools.islice(itertools.cycle(TEXT_IDS), tokens - 1)]
    async with _client(url) as client:
        began = time.perf_counter()
        response = await client.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1, **_SETTINGS})
        seconds = time.perf_counter() - began
    return float(response.raise_for_status().json()["usage"]["prompt_tokens"] / seconds)


async def decode(url: str, streams: int, tokens: int, first_topic: int = 0) -> float:
    """Counts streamed tokens only while every stream is decoding."""

    async def arrivals(client: httpx.AsyncClient, topic: str) -> list[float]:
        body = {"prompt": f"{next(_serial)}. {topic}\n", "max_tokens": tokens, "stream": True, **_SETTINGS}
        times = []
        async with client.stream("POST", "/v1/completions", json=body) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: {") and json.loads(line[6:])["choices"][0]["text"]:
                    times.append(time.perf_counter())
        return times

    async with _client(url) as client:
        topics = itertools.islice(itertools.cycle(TOPICS), first_topic, first_topic + streams)
        each = await asyncio.gather(*(arrivals(client, topic) for topic in topics))
    begin, end = max(times[0] for times in each), min(times[-1] for times in each)
    return sum(begin < moment <= end for times in each for moment in times) / (end - begin)
