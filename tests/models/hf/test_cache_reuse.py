"""The transformers backend resumes a conversation from a snapshot of its cache."""

import gc
import itertools

import numpy as np
import pytest
import torch

from expertd.models.hf.sequence_cache import SequenceCache
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.engine.core import RequestStream
from expertd.router.engine.sequence import EngineRequest, FinishReason
from expertd.runtime.errors import WorkerLost
from tests.support import hf, models
from tests.support.engines import generate

PROMPT, MORE = models.random_tokens(0, 70), models.random_tokens(1, 9)


def load(family, folder):
    model = hf.build(family)
    return model, hf.TransformersParts(models.save(model, folder))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return load("lfm2_moe", tmp_path_factory.mktemp("hybrid"))


def ask(model, engine, prompt, count=3, **options):
    """Checks the answer against transformers, and gives its first output and all the tokens."""
    (outputs,) = generate(engine, [EngineRequest(prompt, count, temperature=1.0, logprobs=1, **options)])
    tokens = prompt + [output.token for output in outputs]
    expected = models.oracle_logits(model, tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    scores = [score.logprob for score in (*outputs[0].prompt_scores, *(output.score for output in outputs))]
    np.testing.assert_allclose(scores, expected[-len(scores) :], rtol=0, atol=1e-4)
    return outputs[0], tokens


@pytest.mark.parametrize(
    "family",
    ["kimi_linear", *(pytest.param(one, marks=pytest.mark.slow) for one in ("deepseek_v4", "inkling2_loop"))],
)
def test_the_next_turn_resumes_with_or_without_the_last_answer(family, tmp_path):
    model, served = load(family, tmp_path)
    engine = served.engine(max_batch_tokens=40)
    first, tokens = ask(model, engine, PROMPT, 14)
    turns = tokens + MORE, PROMPT[:-3] + MORE, PROMPT[:-3] + MORE[::-1]
    cached = [first.cached_tokens, *(ask(model, engine, one)[0].cached_tokens for one in turns)]
    assert cached == [0, 80, 48, 48]


def test_a_shared_system_prompt_is_reused_from_the_third_conversation(hybrid):
    engine = hybrid[1].engine()
    prompts = [PROMPT + models.random_tokens(seed, 40) for seed in (2, 3, 4)]
    assert [ask(hybrid[0], engine, prompt)[0].cached_tokens for prompt in prompts] == [0, 0, 64]


def test_a_request_for_prompt_scores_or_routes_skips_none(hybrid):
    engine = hybrid[1].engine()
    ask(hybrid[0], engine, PROMPT)
    scored, _ = ask(hybrid[0], engine, PROMPT, score_prompt=True)
    routed, _ = ask(hybrid[0], engine, PROMPT, return_prompt_experts=True)
    assert (scored.cached_tokens, len(scored.prompt_scores)) == (0, 69)
    assert (routed.cached_tokens, len(routed.prompt_routes)) == (0, 70)


def test_a_failed_step_is_repeated_and_leaves_its_snapshot_sound(hybrid, monkeypatch):
    model, served = hybrid
    engine, calls, submit = served.engine(), itertools.count(), Dispatcher.submit
    ask(model, engine, PROMPT)

    def failing(*arguments):
        if next(calls) in (1, 10):
            raise WorkerLost("it was lost")
        return submit(*arguments)

    monkeypatch.setattr(Dispatcher, "submit", failing)
    assert [ask(model, engine, PROMPT + more, 5)[0].cached_tokens for more in (MORE, MORE[::-1])] == [48, 48]
    assert next(calls) > 10


def test_a_cache_that_met_nan_is_not_reused(hybrid, monkeypatch):
    model, served = hybrid
    engine, client = served.engine(max_batch_tokens=48), RequestStream()
    with monkeypatch.context() as patch:
        patch.setattr(served.model, "_call", lambda layer, x, *_: torch.full_like(x, torch.nan))
        ((failed,),) = generate(engine, [EngineRequest(PROMPT, 1)])
        engine.start(client, 0, EngineRequest(PROMPT, 1))
        engine.step()
        engine.cancel(client, 0)  # before any logits have shown it
    assert failed.finish is FinishReason.FAILED
    assert ask(model, engine, PROMPT)[0].cached_tokens == 0


def test_snapshots_and_running_caches_stay_within_the_budget(hybrid):
    model, served = hybrid
    engine, client = served.engine(blocks=10, slots=3), RequestStream()
    (caches,) = engine.scheduler.state.others

    def held():
        return sum(one.nbytes for one in gc.get_objects() if type(one) is SequenceCache)

    gc.collect()
    before, peak = held(), 0
    prompts = [models.random_tokens(seed, 70) for seed in range(4)]
    for id, prompt in enumerate(prompts):
        engine.start(client, id, EngineRequest(prompt, 3))
        for _ in range(2):
            engine.step()
            peak = max(peak, held() - before)
    while not engine.idle:
        engine.step()
    assert caches.budget / 2 < peak <= caches.budget
    turns = [prompts[0], prompts[0], prompts[1], prompts[2], prompts[0]]
    assert [ask(model, engine, prompt)[0].cached_tokens for prompt in turns] == [0, 48, 0, 0, 0]
