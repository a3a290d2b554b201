"""The workloads that every server is measured on, through `expertd bench`'s generator, in tokens a second."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

from expertd.terminal import load
from expertd_client import AsyncClient

REFERENCE = json.loads((Path(__file__).parent.parent / "tests/data/granite-reference.json").read_text())
TEXT_IDS = [token for case in REFERENCE["cases"] for token in case["greedy_ids"]]
_serial = itertools.count(1000)  # so that no two prompts start alike


async def answer(url: str, prompt_tokens: int, max_tokens: int) -> load.Run:
    prompt = [next(_serial), *itertools.islice(itertools.cycle(TEXT_IDS), prompt_tokens - 1)]
    async with AsyncClient(url, timeout=900, retries=0) as client:
        return await load.run(client, [prompt], streams=1, max_tokens=max_tokens)


async def long(url: str, tokens: int) -> tuple[float, float]:
    """The rate of a prefill, and of the decode after it."""
    run = await answer(url, tokens, 48)
    return tokens / run.first_token_waits[0], run.decode_rate(1) or float("nan")


async def prefill(url: str, tokens: int = 512) -> float:
    """The prompt's length over the time to a one-token answer."""
    run = await answer(url, tokens, 1)
    return run.prompt_tokens / run.seconds


async def decode(url: str, streams: int, tokens: int, first_topic: int = 0) -> float:
    return await _decode(url, load.prompts(streams, first_topic=first_topic), tokens)


async def decode_many(url: str, streams: int, tokens: int) -> float:
    """Prompts have three tokens, or the first answers would end before the last had begun."""
    starts = range(0, len(TEXT_IDS), len(TEXT_IDS) // streams)[:streams]
    return await _decode(url, [TEXT_IDS[start : start + 3] for start in starts], tokens)


async def _decode(url: str, prompts: Sequence[str | list[int]], tokens: int) -> float:
    """Counts streamed tokens only while every stream is decoding."""
    async with AsyncClient(url, timeout=900, retries=0) as client:
        run = await load.run(client, prompts, len(prompts), tokens)
    return run.decode_rate(len(prompts)) or float("nan")
