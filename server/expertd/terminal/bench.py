"""`expertd bench`: measures a server's throughput and latency."""

import json
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from expertd.terminal import load
from expertd.terminal.tables import table
from expertd_client import AsyncClient

_PERCENTILES = (50, 90, 99)


async def measure(
    client: AsyncClient, prompts: list[str], streams: int, max_tokens: int, model: str | None
) -> dict[str, Any]:
    streams = min(streams, len(prompts))
    errors = Console(stderr=True)
    async with client:
        await load.run(client, load.prompts(1), 1, 2, model)  # so that no start-up is timed
        with Progress(
            console=errors, transient=True, refresh_per_second=1, disable=not errors.is_terminal
        ) as bar:
            task = bar.add_task("Requests", total=len(prompts))
            run = await load.run(client, prompts, streams, max_tokens, model, lambda: bar.advance(task))
    return {
        "requests": len(prompts),
        "concurrency": streams,
        "seconds": run.seconds,
        "prompt_tokens": run.prompt_tokens,
        "completion_tokens": run.completion_tokens,
        "tokens_per_second": run.completion_tokens / run.seconds,
        "decode_tokens_per_second": run.decode_rate(streams),
        "first_token_ms": _percentiles(run.first_token_waits),
        "inter_token_ms": _percentiles(run.inter_token_latencies),
    }


def report(figures: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(figures))
        return
    print(
        "{requests} requests, {concurrency} at a time, in {seconds:.1f} s: "
        "{prompt_tokens:,} tokens in and {completion_tokens:,} out".format(**figures)
    )
    rate = figures["decode_tokens_per_second"]
    steady = f", and {rate:.1f} while every stream was decoding" if rate else ""
    print(f"{figures['tokens_per_second']:.1f} tokens/s{steady}\n")
    times = {"First token": figures["first_token_ms"], "Between tokens": figures["inter_token_ms"]}
    rows = [
        [name, *(f"{value:,.1f}" for value in values.values())] for name, values in times.items() if values
    ]
    Console().print(table(["ms", *(f"p{rank}" for rank in _PERCENTILES)], rows))


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in _PERCENTILES if seconds}
