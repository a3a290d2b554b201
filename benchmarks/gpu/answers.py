"""`expertd serve` against transformers, over HTTP: as it is, with a killed worker, or offloaded."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from processes import expertd, free_port, serving
from timing import DEVICE, REHEARSAL

from expertd_client import Client
from tests.support import models
from tests.support.waiting import wait_for

PROMPTS, TOKENS = ([1, 2], 3) if REHEARSAL else ([3, 18, 70, 600], 250)
TOLERANCE = 1e-3  # in nats
SMALL = "--kv-memory=64MiB", f"--max-model-len={max(PROMPTS) + TOKENS + 60}"  # other stages share the card
FEW_ROWS = ["--max-batch-tokens=2"] if REHEARSAL else []
TINY = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1} if REHEARSAL else {}
ORACLE = models.build("qwen3_moe", use_sliding_window=False, **TINY)


def largest_error(client: Client, seed: int, length: int) -> float:
    """Odd seeds are sampled, with log-probabilities. Even ones are greedy, and must take the best token."""
    prompt, is_sampled = models.random_tokens(seed, length), seed % 2
    how = {"temperature": 1.0, "seed": seed, "logprobs": 0} if is_sampled else {"temperature": 0}
    (choice,) = client.complete(
        prompt, max_tokens=TOKENS, ignore_eos=True, return_token_ids=True, **how
    ).choices
    expected = models.oracle_logits(ORACLE, prompt + choice.token_ids)[length - 1 : -1].log_softmax(1)
    given = torch.tensor([score.logprob for score in choice.logprobs]) if is_sampled else expected.amax(1)
    return float((given - expected[range(TOKENS), choice.token_ids]).abs().max())


def compare(client: Client) -> str:
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        errors = list(threads.map(lambda numbered: largest_error(client, *numbered), enumerate(PROMPTS)))
    assert all(error < TOLERANCE for error in errors), f"log-probabilities are off by {errors}"
    return f"{len(PROMPTS) * TOKENS:,} tokens within {max(errors):.0e} of transformers' log-probabilities"


def serve(folder: Path) -> str:
    with serving(folder, *SMALL, *FEW_ROWS) as url, Client(url, retries=0) as client:
        assert client.cluster().routers[0].device == DEVICE
        schema = {"type": "json_schema", "json_schema": {"name": "digit", "schema": {"enum": [3, 7]}}}
        with client.chat_stream([{"role": "user", "content": "?"}], response_format=schema) as chunks:
            assert json.loads("".join(chunk.text for chunk in chunks)) in (3, 7)
        return compare(client)


def failover(folder: Path) -> str:
    """Two processes on one card are joined by gloo."""
    address, memory = f"127.0.0.1:{free_port()}", "--expert-memory=64MiB"
    with (
        expertd("worker", f"--join={address}", f"--device={DEVICE}", memory) as worker,
        serving(folder, *SMALL, *FEW_ROWS, memory, f"--listen={address}", "--link=gloo") as url,
        Client(url, retries=0) as client,
        ThreadPoolExecutor(1) as thread,
    ):

        def count(figure: str) -> int:
            assert worker.poll() is None, "the worker ended by itself"
            return sum(getattr(one, figure) for one in client.cluster().workers if one.pid == worker.pid)

        wait_for(lambda: count("experts"), 3600)
        rows = count("rows")
        answers = thread.submit(compare, client)
        wait_for(lambda: count("rows") > rows or answers.done(), 3600)
        worker.kill()
        assert client.cluster().routers[0].running, "the answers had ended before the worker was killed"
        return answers.result()


def offload(folder: Path) -> str:
    expert_bytes = 4 * 3 * ORACLE.config.hidden_size * ORACLE.config.moe_intermediate_size
    memory = f"--expert-memory={6 * expert_bytes}"
    with serving(folder, *SMALL, *FEW_ROWS, memory) as url, Client(url, retries=0) as client:
        agreement, (worker,) = compare(client), client.cluster().workers
    assert worker.misses and worker.resident_experts < worker.experts, f"nothing was offloaded: {worker}"
    return f"{agreement}, with {worker.misses:,} misses"


if __name__ == "__main__":
    checks = {check.__name__: check for check in (serve, failover, offload)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    with tempfile.TemporaryDirectory() as folder:
        print(checks[parser.parse_args().check](models.save(ORACLE, Path(folder))))
