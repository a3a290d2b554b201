"""Drafts change no bit of any answer, and leave nothing wrong behind."""

import contextlib
import itertools
import random
from dataclasses import replace

import pytest

from expertd.router.dispatch.failover import Failover
from expertd.router.dispatch.overlap import OverlapChooser
from expertd.router.engine.core import RequestStream
from expertd.router.engine.sequence import EngineRequest, FinishReason
from expertd.router.sampling.penalties import Penalties
from expertd.router.speculation.prompt_lookup import PromptLookup
from expertd.runtime.errors import WorkerLost
from tests.router.asking import asked
from tests.router.engine.test_look_ahead import looking_ahead
from tests.support import models
from tests.support.engines import Parts, bits, generate
from tests.support.speculation import Foresight, speculating

ENDS = frozenset(range(30))
REQUESTS = [
    EngineRequest(models.random_tokens(0, 13), 45, temperature=1.0, seed=1, logprobs=2, return_experts=True),
    EngineRequest(
        models.random_tokens(1, 30), 25, logprobs=1, penalties=Penalties(repetition=1.3, frequency=0.5)
    ),
    EngineRequest(
        models.random_tokens(2, 3),
        60,
        temperature=1.0,
        logprobs=1,
        end_tokens=ENDS,
        penalties=Penalties(min_tokens=21, end_tokens=ENDS),
    ),
    EngineRequest(models.random_tokens(3, 17), 20, temperature=0.7, top_p=0.9, logprobs=0, score_prompt=True),
    EngineRequest([5], 9, logprobs=1, return_experts=True, return_prompt_experts=True),
]
QUICK = ["mixtral", "qwen4_exp"]  # windows; slots, an indexer and n-grams
SLOW = ["granitemoe", "gemma4", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "granitemoehybrid", "nemotron_h"]


@pytest.fixture(scope="module", params=[*QUICK, *(pytest.param(one, marks=pytest.mark.slow) for one in SLOW)])
def parts(request, tmp_path_factory):
    return Parts(models.save(models.build(request.param), tmp_path_factory.mktemp(request.param)))


@pytest.fixture(scope="module")
def plain(parts):
    return generate(parts.engine(), REQUESTS)


def everything(answers):
    return [(bits(own), [(one.route, one.prompt_routes, one.error) for one in own]) for own in answers]


def assert_same(engine, plain, requests=REQUESTS, **drafts):
    speculating(engine, Foresight(requests, plain, **drafts))
    assert everything(generate(engine, requests)) == everything(plain)
    assert 0 < engine.accepted_tokens <= engine.drafted_tokens
    state = engine.scheduler.state
    assert not any(pool.used for pool in [state.blocks, *(kind.pool for kind in state.others)])


def lose_workers(monkeypatch):
    """Every third step turns out to be void after it has sampled."""

    def wait_for_links(self):
        if next(calls) % 3 == 0:
            raise WorkerLost

    calls = itertools.count()
    monkeypatch.setattr(Failover, "_wait_for_links", wait_for_links)


def test_right_drafts_save_steps(parts, plain):
    assert_same(engine := parts.engine(slots=128), plain, errors=0)
    assert engine.steps <= 5 and plain[2][-1].finish is FinishReason.STOP


def test_rejected_tokens_never_reach_the_prefix_cache(parts, plain):
    assert_same(engine := parts.engine(), plain)
    assert engine.accepted_tokens < engine.drafted_tokens
    resumed = [
        EngineRequest([*request.prompt, *(one.token for one in own[:cut]), *tail], 2, logprobs=1)
        for request, own in zip(REQUESTS[:3], plain, strict=False)
        for cut, tail in [(99, []), (17, [77] * 20)]
    ]
    warm = generate(engine, resumed)
    assert everything(warm) == everything(generate(parts.engine(), resumed))
    assert warm[0][0].cached_tokens == 48


def test_with_preemption_and_short_steps(parts, plain):
    assert_same(engine := parts.engine(blocks=7, max_batch_tokens=12, window_blocks=7, slots=9), plain)
    assert engine.scheduler.preemptions


def test_with_lost_workers(parts, plain, monkeypatch):
    lose_workers(monkeypatch)
    assert_same(parts.engine(), plain)


def test_with_overlap(parts, plain, monkeypatch):
    monkeypatch.setattr(OverlapChooser, "step", lambda _, tokens, __: contextlib.nullcontext(tokens > 1))
    assert_same(parts.engine(overlap=True), plain)


def test_drafts_replace_steps_that_were_prepared_ahead(parts, plain):
    engine, chance = parts.engine(), random.Random(0)
    log = looking_ahead(engine, lambda: WorkerLost() if chance.random() < 0.2 else None)
    policy = speculating(engine, Foresight(REQUESTS, plain))._speculation._policy
    policy.wants_drafts = lambda _: chance.random() < 0.3
    assert everything(generate(engine, REQUESTS)) == everything(plain)
    assert engine.accepted_tokens and "launch prepare wait prepare" in " ".join(log)


def test_a_draft_takes_only_spare_state(parts, plain):
    engine = parts.engine(blocks=4, window_blocks=4, slots=3)
    assert_same(engine, plain[:1], REQUESTS[:1], errors=0)
    assert not engine.scheduler.preemptions


def test_drafts_evict_only_the_oldest_snapshots_of_a_full_pool(tmp_path):
    parts = Parts(models.save(models.build("nemotron_h"), tmp_path))
    earlier = [EngineRequest(models.random_tokens(n, 17), 1) for n in range(10, 26)]
    engine, request = parts.engine(slots=16), replace(REQUESTS[4], max_tokens=14)
    for one in earlier:
        generate(engine, [one])
    assert_same(engine, generate(parts.engine(), [request]), [request])
    assert [generate(engine, [one])[0][0].cached_tokens for one in earlier[:3:-1]] == [16] * 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.mark.parametrize("is_flaky", [False, True])
def test_a_grammar_follows_only_the_tokens_that_count(folder, monkeypatch, is_flaky):
    fields = {"grammar": 'start: "[" /[a-z]{9}/ "," /[0-9]{12}/ "]"', "temperature": 5, "logprobs": 1}
    parts, requests = Parts(folder), [asked(folder, prompt=[5 + n], seed=n, **fields) for n in range(3)]
    plain = generate(parts.engine(), requests)
    assert {own[-1].finish for own in plain} == {FinishReason.STOP}
    if is_flaky:
        lose_workers(monkeypatch)
    assert_same(parts.engine(), plain, requests)


def test_a_rejected_token_that_gives_nan_harms_nothing(folder):
    parts = Parts(folder)
    assert_same(parts.engine(), generate(parts.engine(), REQUESTS[:1]), REQUESTS[:1], wrong=models.POISON)


def test_tokens_before_a_failure_in_mid_draft_are_delivered(tmp_path):
    model, request = models.build("granitemoe", tie_word_embeddings=False), REQUESTS[0]
    (sound,) = generate(Parts(models.save(model, tmp_path / "sound")).engine(), [request])
    fatal = next(one.token for one in sound[5:] if one.token not in request.prompt)
    model.get_input_embeddings().weight[fatal] = float("nan")
    parts = Parts(models.save(model, tmp_path / "poisoned"))
    (plain,) = generate(parts.engine(), [request])
    assert len(plain) > 3 and plain[-1].finish is FinishReason.FAILED
    assert_same(parts.engine(), [plain], [request], errors=0)


def test_a_drafter_that_fails_harms_nothing(tiny, caplog):
    parts, drafter = Parts(tiny), PromptLookup()
    drafter.propose = lambda *_: 1 / 0
    answers = generate(speculating(parts.engine(), drafter), REQUESTS[:1])
    assert everything(answers) == everything(generate(parts.engine(), REQUESTS[:1]))
    assert caplog.text.count("drafting failed") == 1


def test_prompt_lookup_gives_several_tokens_in_one_message(tiny):
    parts, client = Parts(tiny), RequestStream()
    request = EngineRequest([7, 7, 7], 12, logprobs=1, penalties=Penalties(bias={7: 100}))
    engine = speculating(parts.engine(), PromptLookup())
    engine.start(client, 0, request)
    engine.step()
    engine.step()
    first, rest = client.outputs.get_nowait(), client.outputs.get_nowait()
    assert bits(first + rest) == bits(*generate(parts.engine(), [request]))
    assert (engine.drafted_tokens, engine.accepted_tokens, engine.idle) == (10, 10, True)
