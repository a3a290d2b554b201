"""What a long prompt or a large batch does to other requests, in seconds."""

import argparse
import asyncio
import itertools
import time

import httpx
import load
from servers import MODEL, expertd, processor, running

from expertd_client import AsyncClient

_serial = itertools.count(2000)  # so that no two prompts start alike


def prompt(tokens: int) -> list[int]:
    return [next(_serial), *itertools.islice(itertools.cycle(load.TEXT_IDS), tokens - 1)]


async def chat(url: str, max_tokens: int) -> list[float]:
    """The wait for each token."""
    times = [time.perf_counter()]
    async with AsyncClient(url, timeout=900, retries=0) as client:
        question = [{"role": "user", "content": f"Tell a long story about the number {next(_serial)}."}]
        async with await client.chat_stream(question, max_tokens=max_tokens, temperature=0) as stream:
            times += [time.perf_counter() async for chunk in stream if chunk.text]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


async def beside(url: str, body: dict[str, object], delay: float) -> tuple[float, float, float]:
    """A new chat's first token; the longest pause of that chat, and of one that was running already."""
    async with httpx.AsyncClient(base_url=url, timeout=900, trust_env=False) as client:

        async def heavy() -> None:
            (
                await client.post("/v1/completions", json=body | {"prompt": body["prompt"]()})
            ).raise_for_status()

        other = asyncio.create_task(heavy())
        await asyncio.sleep(delay)
        first, *pauses = await chat(url, 8)
        assert not other.done(), "the load ended before the chat did"
        other.cancel()

        stream = asyncio.create_task(chat(url, 48))
        await asyncio.sleep(0.7)
        other = asyncio.create_task(heavy())
        _, *running_pauses = await stream
        other.cancel()
    await asyncio.sleep(11)  # until the router takes long steps again
    return first, max(pauses), max(running_pauses)


async def measure(url: str, rounds: int) -> None:
    await chat(url, 8)
    loads = {
        "A prompt of 4,000 tokens": {"prompt": lambda: prompt(4000), "max_tokens": 1},
        "1,000 prompts of 16 tokens": {"prompt": lambda: [prompt(16) for _ in range(1000)], "max_tokens": 16},
    }
    print("| Beside | First token | Its longest pause | A running stream's |\n|---|---|---|---|")
    for name, body in loads.items():
        trials = [await beside(url, body, 1 + 0.7 * number) for number in range(rounds)]
        print(f"| {name} |", *(f"{max(column):.2f} s |" for column in zip(*trials, strict=True)))
    rates = [await load.prefill(url, 4000) for _ in range(rounds)]
    print("A lone prefill of 4,000 tokens:", ", ".join(f"{rate:.0f}" for rate in rates), "tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="the worst of them is shown")
    arguments, options = parser.parse_known_args()
    print(processor())
    with running(expertd(arguments.model, *options)) as server:
        asyncio.run(measure(server.url, arguments.rounds))


if __name__ == "__main__":
    main()
