"""Recurrent and windowed state through the engine: the same bits however it is run, and what is reused."""

import itertools

import pytest

from expertd.router.dispatch.failover import Failover
from expertd.router.engine.sequence import EngineRequest, Sequence
from expertd.runtime.errors import WorkerLost
from tests.support import models
from tests.support.engines import Parts, bits, generate

REQUESTS = [
    EngineRequest(
        models.random_tokens(n % 2, 3 + 17 * n), 20, temperature=1.0, seed=n, logprobs=2, score_prompt=n == 3
    )
    for n in range(6)
]
SYSTEM, OPENING = models.random_tokens(9, 2000), [41, 42, 43, 44, 45]


@pytest.fixture(scope="module", params=[*models.HYBRIDS, "gemma4", "gpt_oss", "mixtral", "glm4_moe_lite"])
def parts(request, tmp_path_factory):
    return Parts(models.save(models.build(request.param), tmp_path_factory.mktemp(request.param)))


@pytest.fixture(scope="module")
def alone(parts):
    return [bits(generate(parts.engine(), [request])[0]) for request in REQUESTS]


def answers(engine):
    return list(map(bits, generate(engine, REQUESTS)))


@pytest.mark.parametrize("max_batch_tokens", [7, 512])
def test_batches_chunks_and_a_warm_cache_change_no_bit(parts, alone, max_batch_tokens):
    engine = parts.engine(max_batch_tokens=max_batch_tokens)
    assert answers(engine) == alone
    warm = generate(engine, REQUESTS)
    assert list(map(bits, warm)) == alone and warm[-1][0].cached_tokens >= 64


def test_preemption_changes_no_bit(parts, alone):
    engine = parts.engine(blocks=8, max_batch_tokens=30, window_blocks=7, slots=7)
    assert answers(engine) == alone and engine.scheduler.preemptions


def test_a_repeated_step_changes_no_bit(parts, alone, monkeypatch):
    def wait_for_links(self):
        if next(calls) % 3 == 0:
            raise WorkerLost

    calls = itertools.count()
    monkeypatch.setattr(Failover, "_wait_for_links", wait_for_links)
    assert answers(parts.engine(max_batch_tokens=40)) == alone


def chat(engine, prompt, max_tokens=1):
    """The answer, and how many of the prompt's tokens were computed."""
    (outputs,) = generate(engine, [EngineRequest(prompt, max_tokens, temperature=1.0, logprobs=0)])
    return outputs, len(prompt) - outputs[0].cached_tokens


@pytest.mark.parametrize("length", [96, 99, 111])
def test_a_second_turn_computes_its_new_tokens_and_few_more(parts, length):
    engine, history, question = parts.engine(), SYSTEM[:length], [50] * 30
    answer = [output.token for output in chat(engine, history + OPENING, 90)[0]]
    assert chat(engine, history + OPENING + answer + question)[1] <= len(question) + 16
    without_reasoning = history + OPENING[:2] + answer[70:] + question
    outputs, computed = chat(engine, without_reasoning)
    assert computed <= 20 + len(question) + 32
    assert bits(outputs) == bits(chat(parts.engine(), without_reasoning)[0])


def test_a_system_prompt_is_reused_from_the_third_conversation_on(parts):
    engine = parts.engine(blocks=512, window_blocks=48, slots=12)
    computed = [chat(engine, SYSTEM + [50 + n] * 100)[1] for n in range(8)]
    assert computed[2:] == [100] * 6


def test_a_request_that_meets_nan_leaves_no_snapshot_behind(tmp_path):
    model = models.build("nemotron_h")
    model.get_input_embeddings().weight[models.POISON] = float("nan")
    engine = Parts(models.save(model, tmp_path)).engine(max_batch_tokens=32)
    assert chat(engine, [5] * 40 + [models.POISON] * 40)[0][0].error
    assert not engine.scheduler.state.others[0].has_prefix(Sequence(EngineRequest([5] * 40, 1)), 32)
    assert chat(engine, [5] * 40)[1] == 40
