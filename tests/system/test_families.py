"""Each native family through real processes: against transformers, and against the bits of one process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from expertd.router.engine.sequence import EngineRequest
from tests.support import models
from tests.support.engines import Parts, generate
from tests.support.servers import Server

pytestmark = pytest.mark.slow

PROMPTS = [models.random_tokens(n, 15 + 9 * n) for n in range(4)]  # the window is 21
OPTIONS = {"max_tokens": 12, "logprobs": 20, "ignore_eos": True, "return_token_ids": True, "echo": True}
WITH_FAILOVER = [*models.HYBRIDS, "gemma4", "glm4_moe_lite", "minimax_m2", "kimi_k2", "kimi_k25"]


def assert_survives_a_lost_worker_and_a_lost_router(server):
    """The second answer also starts from a warm cache."""

    def answer(pids):
        chunks = []
        options = {"max_tokens": 600, "seed": 2, "logprobs": 0, "extra_body": {"ignore_eos": True}}
        for chunk in server.openai.completions.create(
            model=server.model, prompt=PROMPTS[-1], stream=True, **options
        ):
            chunks += chunk.choices[0].logprobs.token_logprobs
            if pids and len(chunks) >= (20 if len(pids) == 2 else 80):
                psutil.Process(pids.pop()).kill()
        return chunks

    expected, cluster = answer([]), server.sdk.cluster()
    assert answer([cluster.routers[0].pid, cluster.workers[0].pid]) == expected and len(expected) == 600
    assert "expertd_resumed_generations_total 1.0" in server.http.get("/metrics").text


@pytest.mark.parametrize("family", list(models.FAMILIES)[1:])  # Granite is in most other tests
def test_prefill_and_decode_match_transformers_with_the_bits_of_one_worker_alone(family, tmp_path):
    model = models.build(family)
    parts = Parts(models.save(model, tmp_path))
    with Server(tmp_path, "--max-batch-tokens=32", "--threads=1") as server, ThreadPoolExecutor() as threads:
        sdk = server.ready().sdk
        answers = list(
            threads.map(lambda prompt: sdk.complete(prompt, seed=1, **OPTIONS).choices[0], PROMPTS)
        )
        if family in WITH_FAILOVER:
            assert_survives_a_lost_worker_and_a_lost_router(server)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        tokens, entries = prompt + answer.token_ids, answer.logprobs[1:]
        expected = models.oracle_logits(model, tokens).log_softmax(1)[:-1]
        chosen, best = (
            [entry.logprob for entry in entries],
            [list(entry.top.values())[:20] for entry in entries],
        )
        np.testing.assert_allclose(chosen, expected[range(len(entries)), tokens[1:]], rtol=0, atol=1e-4)
        np.testing.assert_allclose(best, expected.topk(20).values, rtol=0, atol=1e-4)

        request = EngineRequest(prompt, 12, temperature=1.0, seed=1, logprobs=0, score_prompt=True)
        (alone,) = generate(parts.engine(), [request])
        assert chosen == [score.logprob for score in (*alone[0].prompt_scores, *(one.score for one in alone))]
