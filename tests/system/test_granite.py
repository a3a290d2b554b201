"""The real model, as `make serve` runs it."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from expertd.weights import hub
from tests.support.servers import Server, open_request
from tests.support.waiting import wait_for

REFERENCE = json.loads((Path(__file__).parent.parent / "data/granite-reference.json").read_text())
MODEL, CASES = REFERENCE["model"], REFERENCE["cases"]
pytestmark = pytest.mark.timeout(900)  # the first run downloads 2.5 GiB


@pytest.fixture(scope="module")
def checkpoint_bytes():
    return (hub.locate(MODEL) / "model.safetensors").stat().st_size


@pytest.fixture(scope="module")
def granite(checkpoint_bytes):
    with Server(MODEL) as server:
        yield server.ready()


def test_the_official_client_holds_a_streamed_chat(granite):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    for expected in ("Paris", "Rome"):
        stream = granite.openai.chat.completions.create(
            model=MODEL, messages=messages, temperature=0, max_tokens=20, stream=True
        )
        answer = "".join(chunk.choices[0].delta.content for chunk in stream)
        assert expected in answer
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "And of Italy?"}]
    assert [(worker.experts, worker.rows > 0) for worker in granite.sdk.cluster().workers] == [
        (384, True)
    ] * 2


@pytest.mark.slow
def test_log_probabilities_match_transformers(granite):
    errors, agreements = [], []
    for case in CASES:
        answer = granite.sdk.complete(
            case["prompt_ids"] + case["greedy_ids"], echo=True, logprobs=1, max_tokens=0
        )
        count = len(case["greedy_ids"])
        for score, expected in zip(
            answer.choices[0].logprobs[-count:], case["logprobs"][-count:], strict=True
        ):
            errors.append(abs(score.logprob - expected))
            agreements.append(score.logprob == max(score.top.values()))
    print(
        f"mean error {np.mean(errors):.5f}, same best token {np.mean(agreements):.2%}, {len(errors)} tokens"
    )
    assert np.mean(errors) <= 0.02
    assert np.mean(agreements) >= 0.97


@pytest.mark.slow
def test_a_request_has_the_same_bits_alone_and_among_15(granite):
    def ask(n):
        prompt = (
            f"{n} " * (n % 4) + "Once upon a time, in a village by the sea, there lived a very old fisher who"
        )
        return granite.sdk.complete(prompt, seed=n, max_tokens=8, logprobs=2, return_token_ids=True)

    alone = ask(3)
    with ThreadPoolExecutor(16) as threads:
        among = list(threads.map(ask, range(16)))[3]
    assert among.choices == alone.choices
    assert (alone.usage.cached_tokens, among.usage.cached_tokens) == (0, 16)


@pytest.mark.slow
def test_memory_stays_within_the_checkpoint_and_1_5_gib(granite, checkpoint_bytes):
    held = {p.pid: p.memory_full_info().pss for p in [granite.process, *granite.process.children()]}
    print(f"PSS beyond the checkpoint: {(sum(held.values()) - checkpoint_bytes) / 2**20:.0f} MiB")
    assert sum(held.values()) <= checkpoint_bytes + 1.5 * 2**30
    assert held[granite.router().pid] < 2**30  # the experts are 2.25 GiB


@pytest.mark.slow
def test_a_prefill_stops_within_two_steps_of_a_disconnect(granite):
    with open_request(granite, {"prompt": list(range(1000, 5000))}):  # eight steps
        steps = wait_for(lambda: (router := granite.router()).running and router).steps
    wait_for(lambda: granite.router().kv_blocks_used == 0)
    assert granite.router().steps - steps <= 2
