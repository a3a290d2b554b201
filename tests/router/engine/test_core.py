import itertools
import time
from dataclasses import replace

import numpy as np
import pytest

from expertd.models.decoder import Decoder
from expertd.router.dispatch.failover import Failover
from expertd.router.engine.core import RequestStream
from expertd.router.engine.sequence import EngineRequest, FinishReason
from expertd.router.loop import EngineLoop
from expertd.runtime.errors import WorkerLost
from tests.support import models
from tests.support.engines import Parts, bits, generate

REQUESTS = [
    EngineRequest(
        models.random_tokens(n % 5, 3 + 7 * n),  # some share a prefix
        max_tokens=25,
        temperature=n % 3 * 0.6,
        top_k=n % 4 * 10,
        top_p=1 - n % 2 * 0.1,
        seed=n,
        logprobs=n % 4,
        score_prompt=n % 3 == 0,
    )
    for n in range(16)
]


@pytest.fixture(scope="module")
def parts(tiny):
    return Parts(tiny)


@pytest.fixture(scope="module")
def alone(parts):
    return [bits(generate(parts.engine(), [request])[0]) for request in REQUESTS]


def test_scores_of_prompt_and_answer_match_transformers(parts):
    request = replace(REQUESTS[15], temperature=1.5, top_k=5)
    (outputs,) = generate(parts.engine(max_batch_tokens=50), [request])
    tokens = request.prompt + [output.token for output in outputs]
    scores = [*outputs[0].prompt_scores, *(output.score for output in outputs)]
    expected = models.oracle_logits(models.build("granitemoe"), tokens)[:-1].log_softmax(1)
    np.testing.assert_allclose(
        [s.logprob for s in scores], expected[range(len(scores)), tokens[1:]], atol=1e-4
    )
    assert [s.top_tokens for s in scores] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize("max_batch_tokens", [1, 7, 512])
def test_batching_and_chunking_change_no_bit(parts, alone, max_batch_tokens):
    assert list(map(bits, generate(parts.engine(max_batch_tokens=max_batch_tokens), REQUESTS))) == alone


@pytest.mark.parametrize("max_batch_tokens", [9, 512])
def test_preemption_changes_no_bit(parts, alone, max_batch_tokens):
    engine = parts.engine(blocks=10, max_batch_tokens=max_batch_tokens)
    assert list(map(bits, generate(engine, REQUESTS))) == alone
    assert engine.scheduler.preemptions > 0
    assert engine.scheduler.state.blocks.used == 0


def test_a_warm_prefix_cache_changes_no_bit(parts, alone):
    engine = parts.engine()
    generate(engine, REQUESTS)
    warm = generate(engine, REQUESTS)
    assert list(map(bits, warm)) == alone
    expected = [0 if r.score_prompt else (len(r.prompt) - 1) // 16 * 16 for r in REQUESTS]
    assert [outputs[0].cached_tokens for outputs in warm] == expected


def test_a_resumed_request_goes_on_as_it_would_have(parts, alone):
    tokens = tuple(token for token, *_ in alone[7])
    resumed = [replace(REQUESTS[7], generated=tokens[:count]) for count in (10, 25)]
    rest, nothing = map(bits, generate(parts.engine(), resumed))
    assert rest == alone[7][10:]
    assert nothing == [(None, None, (), FinishReason.LENGTH)]


def test_a_request_may_fill_the_whole_cache(parts):
    (outputs,) = generate(parts.engine(blocks=2), [EngineRequest([5] * 20, max_tokens=12)])
    assert len(outputs) == 12


def test_decoding_goes_on_during_a_long_prefill(parts):
    engine, client = parts.engine(max_batch_tokens=8), RequestStream()
    engine.start(client, 0, EngineRequest([5], max_tokens=100))
    engine.start(client, 1, EngineRequest([6] * 100, max_tokens=1))
    for _ in range(10):
        engine.step()
        assert [output.id for output in client.outputs.get_nowait()] == [0]


def test_cancelling_takes_effect_at_the_next_step(parts):
    engine, leaving, staying = parts.engine(max_batch_tokens=8), RequestStream(), RequestStream()
    for id, length in enumerate([2, 100, 100]):
        engine.start(leaving, id, EngineRequest([5 + id] * length, max_tokens=100))
    engine.step()
    assert (len(engine.scheduler.running), len(engine.scheduler.waiting)) == (2, 1)
    engine.cancel(leaving, 0)
    engine.leave(leaving)
    engine.start(staying, 0, EngineRequest([9], max_tokens=1))
    rows = parts.workers[0].stats().rows
    engine.step()
    assert parts.workers[0].stats().rows - rows == 2 * 3
    assert engine.scheduler.state.blocks.used == 0
    assert staying.outputs.get_nowait()[0].finish is FinishReason.LENGTH


def test_a_request_that_meets_nan_leaves_no_prefix_behind(tmp_path):
    engine = Parts(models.save_scripted(tmp_path)).engine(max_batch_tokens=32)
    ((failed,),) = generate(engine, [EngineRequest([5] * 20 + [models.POISON] + [5] * 20, max_tokens=1)])
    ((healthy,),) = generate(engine, [EngineRequest([5] * 20, max_tokens=1)])
    assert (failed.finish, healthy.finish, healthy.cached_tokens) == (
        FinishReason.FAILED,
        FinishReason.LENGTH,
        0,
    )


def test_a_step_whose_reply_was_lost_on_its_way_is_done_again(parts, alone, monkeypatch):
    def wait_for_links(self):
        if next(calls) % 3 == 0:
            raise WorkerLost

    calls = itertools.count()
    monkeypatch.setattr(Failover, "_wait_for_links", wait_for_links)
    assert list(map(bits, generate(parts.engine(max_batch_tokens=40), REQUESTS))) == alone


def test_steps_of_one_shape_read_the_same_addresses(tmp_path, monkeypatch):
    def forward(
        step,
        *rest,
    ):
        arrays = [step.tokens, *itertools.chain(*step.batches.values()), *step.slots, *step.lookups.values()]
        seen.append((tuple(one.shape for one in arrays), tuple(one.ctypes.data for one in arrays)))
        kept.append(arrays)  # so that new memory would have a new address
        return Decoder.forward(parts.decoder, step, *rest)

    parts = Parts(models.save(models.build("qwen4_exp"), tmp_path))  # it has every kind of input

    seen, kept = [], []
    monkeypatch.setattr(parts.decoder, "forward", forward)
    generate(parts.engine(max_batch_tokens=40), REQUESTS)
    assert 5 < len(dict(seen)) == len(set(seen)) < len(seen)


def test_with_no_worker_each_request_has_its_own_deadline_and_a_drain_still_ends(tiny):
    loop, client, engine = (
        EngineLoop(lambda: "no worker", timeout=1000),
        RequestStream(),
        Parts(tiny).engine(),
    )
    loop.workloads = [engine]
    engine.start(client, 0, EngineRequest([1], 1))
    between = time.monotonic()
    engine.start(client, 1, EngineRequest([1], 1))
    engine.expire(between, "no worker")
    assert [(output.id, output.finish) for output in client.outputs.get()] == [(0, FinishReason.UNAVAILABLE)]
    loop.drain(0.1)
    loop.run()
    assert list(client.sequences) == [1]
