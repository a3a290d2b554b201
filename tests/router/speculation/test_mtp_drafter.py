"""The MTP head's drafts are the oracle's however a request is run, and change no answer."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from expertd.models.state import PoolSizes
from expertd.router.engine.sequence import EngineRequest
from expertd.router.speculation.drafter import Draft, Drafter
from expertd.router.speculation.mtp_drafter import MtpDrafter
from expertd.router.speculation.prompt_lookup import PromptLookup
from expertd_kernels import Format
from tests.router.speculation.test_verification import REQUESTS, everything, lose_workers
from tests.support import ggufs, models, mtp
from tests.support.engines import Parts, generate
from tests.support.speculation import Foresight, WholeDrafts, speculating

GREEDY = [EngineRequest(models.random_tokens(n, size), 22, logprobs=0) for n, size in enumerate([41, 30])]


class NoDrafts(Drafter):
    def propose(self, sequence, most):
        return Draft([], [])


class EverySo(WholeDrafts):
    """It lets rows pile up between drafts."""

    def __init__(self, steps):
        self._period, self._steps = steps, 0

    def wants_drafts(self, sequences):
        self._steps += 1
        return self._steps % self._period == 0


@pytest.fixture(scope="module")
def built():
    return mtp.build()


@pytest.fixture(scope="module")
def parts(built, tmp_path_factory):
    return Parts(mtp.save(*built, tmp_path_factory.mktemp("random")), mtp=True)


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    return Parts(mtp.save(*mtp.build_predictable(), tmp_path_factory.mktemp("predictable")), mtp=True)


def drafting(parts, drafter=None, policy=None, blocks=64, max_batch_tokens=512):
    """An engine whose head's cache starts as NaN, and the list of that head's drafts with their contexts."""
    head = MtpDrafter(parts.loaded.mtp, parts.dispatcher, PoolSizes(blocks), max_batch_tokens)
    head._state.cache.blocks[:] = np.nan
    proposed, propose = [], head.propose

    def recording(lengths):
        drafts = propose(lengths)
        proposed.extend((list(one.tokens), draft, lengths[one]) for one, draft in drafts.items())
        return drafts

    head.propose = recording
    engine = parts.engine(blocks, max_batch_tokens)
    return speculating(engine, drafter or NoDrafts(), policy, head), proposed


def assert_as_the_oracle(built, proposed):
    assert len(proposed) >= 3
    for tokens, draft, length in proposed:
        logits = mtp.oracle_logits(*built, tokens, draft[:-1])
        assert logits[-length:].argmax(-1).tolist() == draft


def test_after_chunked_prefill_and_from_the_prefix_cache(built, parts):
    engine, proposed = drafting(parts, policy=EverySo(7), max_batch_tokens=11)
    generate(engine, GREEDY[:1])
    assert generate(engine, GREEDY[:1])[0][0].cached_tokens >= 16
    assert_as_the_oracle(built, proposed)


@pytest.mark.slow
@pytest.mark.parametrize("period", [1, 5])
@pytest.mark.parametrize("is_flaky", [False, True])
def test_with_preemption_accepted_drafts_and_lost_workers(built, parts, monkeypatch, period, is_flaky):
    plain = generate(parts.engine(), GREEDY)
    right, calls = Foresight(GREEDY, plain), iter(range(10**6))
    sometimes = NoDrafts()
    sometimes.propose = lambda one, most: right.propose(one, min(most, 6) if next(calls) % 3 == 0 else 0)
    if is_flaky:
        lose_workers(monkeypatch)
    engine, proposed = drafting(parts, sometimes, EverySo(period), blocks=6, max_batch_tokens=13)
    assert everything(generate(engine, GREEDY)) == everything(plain)
    assert engine.scheduler.preemptions and engine.accepted_tokens
    assert_as_the_oracle(built, proposed)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_head_that_predicts_well_is_accepted(predictable, temperature):
    engine, _ = drafting(predictable)
    generate(engine, [replace(one, max_tokens=60, temperature=temperature) for one in GREEDY])
    assert engine.accepted_tokens > 0.9 * engine.drafted_tokens
    assert engine.steps < 20


def test_answers_and_routes_are_those_of_the_model_without_a_head(predictable):
    requests = [*REQUESTS, EngineRequest(models.random_tokens(5, 32), 0, logprobs=0, score_prompt=True)]
    unaided = Parts(predictable.source.path).engine()
    engine, _ = drafting(predictable)
    assert everything(generate(engine, requests)) == everything(generate(unaided, requests))
    assert 0 < engine.accepted_tokens < engine.drafted_tokens


def test_a_long_match_is_preferred_to_the_head(predictable):
    (first,) = generate(predictable.engine(), [request := replace(GREEDY[0], max_tokens=60)])
    said = [*request.prompt, *(one.token for one in first)]
    engine, proposed = drafting(predictable, PromptLookup())
    generate(engine, [replace(request, prompt=said + request.prompt, max_tokens=33)])
    assert engine.accepted_tokens > 25
    assert not proposed


def test_a_head_that_gives_nan_or_fails_harms_nothing(built, parts, tmp_path, monkeypatch, caplog):
    plain = everything(generate(parts.engine(), GREEDY))
    mtp.edit_tensors(mtp.save(*built, tmp_path), {"mtp.fc.weight": torch.full((60, 120), torch.nan)})
    engine, proposed = drafting(Parts(tmp_path, mtp=True))
    assert everything(generate(engine, GREEDY)) == plain
    assert proposed and not engine.drafted_tokens

    monkeypatch.setattr(parts.loaded.mtp, "forward", lambda *_: 1 / 0)
    assert everything(generate(drafting(parts)[0], GREEDY)) == plain
    assert caplog.text.count("the MTP head failed") == 1


@pytest.mark.parametrize("method", ["from_model", "store"])
def test_a_head_that_cannot_keep_its_cache_fails_no_request(parts, monkeypatch, caplog, method):
    plain = everything(generate(parts.engine(), GREEDY))
    monkeypatch.setattr(parts.loaded.mtp, method, lambda *_: 1 / 0)
    assert everything(generate(drafting(parts)[0], GREEDY)) == plain
    assert caplog.text.count("the MTP head failed") == 1


@pytest.mark.slow
def test_a_head_in_q8_0_is_accepted(tmp_path):
    built = mtp.build_predictable(hidden_size=96, moe_intermediate_size=32)
    ggufs.convert([(mtp.save(*built, tmp_path / "m"), file := tmp_path / "m.gguf", ["--outtype=q8_0"])])
    engine, _ = drafting(parts := Parts(file, mtp=True))
    assert parts.layers[-1].experts[0].up.values.format is Format.Q8_0
    assert everything(generate(engine, GREEDY)) == everything(generate(Parts(file).engine(), GREEDY))
    assert engine.accepted_tokens > engine.drafted_tokens / 2
