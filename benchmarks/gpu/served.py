"""Tokens/s of `expertd serve` over HTTP on a generated Q4_K_M file, resident or offloaded."""

import argparse
import asyncio

import numpy as np
from generated import QUANTISED, WORKLOADS, Generated, Workload, expert_bytes
from processes import serving
from timing import REHEARSAL, report

from expertd.terminal import load
from expertd.weights.gguf.container import read_headers
from expertd_client import AsyncClient, Client

WARM_UP_TOKENS, TOKENS = 4, 48
rng = np.random.default_rng(0)


async def tokens_per_second(url: str, workload: Workload, vocabulary: int, tokens: int) -> float:
    prompts = workload.prompts(rng, vocabulary)
    async with AsyncClient(url, retries=0) as client:
        run = await load.run(client, prompts, workload.streams, tokens if workload.steps else 1)
    return (run.decode_rate(workload.streams) or 0) if workload.steps else run.prompt_tokens / run.seconds


def measure(generated: Generated, *, offloaded: bool) -> None:
    path, vocabulary = generated.path(), generated.model.vocabulary
    options, where = ["--max-model-len=4096", "--kv-memory=1GiB"], "HTTP"
    if offloaded:
        options.append(f"--expert-memory={expert_bytes(read_headers(path)) // 3}")
        where += ", a third of the experts resident"
    if REHEARSAL:
        options.append("--kernels=cpu")  # other stages serve on the interpreter, which would take minutes
    with serving(path, "--speculate=off", *options) as url, Client(url) as client:
        for workload in WORKLOADS:
            asyncio.run(tokens_per_second(url, workload, vocabulary, WARM_UP_TOKENS))
            rate = asyncio.run(tokens_per_second(url, workload, vocabulary, TOKENS))
            assert rate, "the streams never decoded together"
            row = generated.row(generated.stored_layers, f"{where}, {workload.name}, tokens/s")
            report(row, "expertd", f"{rate:,.0f}")
        (worker,) = client.cluster().workers
    assert bool(worker.misses) == offloaded, f"there were {worker.misses} misses"
    print(f"a hit rate of {worker.hits / (worker.hits + worker.misses):.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offloaded", action="store_true")
    parser.add_argument("--shallow", action="store_true", help="serve 4 layers, to compile the kernels")
    parser.add_argument("--write", action="store_true", help="only write the file")
    options = parser.parse_args()
    if options.write:
        print(f"{QUANTISED.path().stat().st_size / 2**30:.1f} GiB")
    else:
        measure(
            QUANTISED._replace(stored_layers=4) if options.shallow else QUANTISED, offloaded=options.offloaded
        )
