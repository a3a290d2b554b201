"""Preparing the next step early changes no bit, whatever then becomes of the step that was running."""

import random

import pytest

from expertd.router.engine.core import RequestStream
from expertd.router.engine.sequence import EngineRequest, FinishReason
from expertd.router.sampling.penalties import Penalties
from expertd.runtime.errors import DeviceFailed, WorkerLost
from tests.support import models
from tests.support.engines import Parts, bits, generate

REQUESTS = [
    EngineRequest(models.random_tokens(0, 13), 40, temperature=1.0, seed=1, logprobs=1),
    EngineRequest(models.random_tokens(1, 30), 25, logprobs=1, penalties=Penalties(frequency=0.5)),
    EngineRequest(
        models.random_tokens(2, 3), 60, temperature=1.0, logprobs=1, end_tokens=frozenset(range(30))
    ),
    EngineRequest(models.random_tokens(3, 16), 20, logprobs=1),
]


def looking_ahead(engine, fault=lambda: None):
    """Makes the CPU's runner call `meanwhile` as a GPU's does. A step that `fault` fails leaves garbage."""
    runner, log = engine._runner, []
    prepare = runner.prepare

    def with_time_to_spare(chunks):
        execute = prepare(chunks)
        log.append("prepare")

        def run(experts, meanwhile):
            if any(chunk.end - chunk.start > 1 or chunk.sequence.pending > 1 for chunk in chunks):
                return execute(experts, meanwhile)
            log.append("launch")
            meanwhile()
            log.append("wait")
            if error := fault():  # nothing has been written where the step's state belongs
                raise error
            return execute(experts, meanwhile)

        return run

    runner.prepare = with_time_to_spare
    return log


@pytest.fixture(scope="module", params=["mixtral", "qwen4_exp"])  # windows; slots and n-grams
def parts(request, tmp_path_factory):
    return Parts(models.save(models.build(request.param), tmp_path_factory.mktemp(request.param)))


@pytest.mark.parametrize("room", [{}, {"running": 2}, {"blocks": 7, "slots": 6}], ids=str)
def test_no_bit_changes_though_workers_are_lost(parts, room):
    engine, chance = parts.engine(**room), random.Random(0)
    log = looking_ahead(engine, lambda: WorkerLost() if chance.random() < 0.2 else None)
    expected = list(map(bits, generate(parts.engine(), REQUESTS)))
    assert list(map(bits, generate(engine, REQUESTS))) == expected
    assert " ".join(log).count("launch prepare wait") > 10
    resumed = [
        EngineRequest([*one.prompt, *(step[0] for step in own)], 2, logprobs=1)
        for one, own in zip(REQUESTS, expected, strict=True)
    ]
    assert list(map(bits, generate(engine, resumed))) == list(map(bits, generate(parts.engine(), resumed)))
    assert engine.scheduler.state.blocks.used == 0


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
def test_a_step_that_never_ended_leaves_nothing_in_the_prefix_cache(parts, ending):
    engine, client, request = parts.engine(), RequestStream(), EngineRequest(models.random_tokens(0, 15), 9)
    faults = [WorkerLost() if ending == "cancelled" else ValueError()]
    looking_ahead(engine, lambda: faults.pop() if faults else None)
    engine.start(client, 0, request)
    engine.step()
    engine.step()  # it would complete a block
    engine.cancel(client, 0)
    engine.step()
    assert engine.idle and not faults
    longer = [EngineRequest([*request.prompt, client.outputs.get()[0].token, 7], 2, logprobs=1)]
    assert bits(*generate(engine, longer)) == bits(*generate(parts.engine(), longer))


def test_a_newcomer_joins_the_very_next_step_and_delays_no_token(tiny):
    engine, client = Parts(tiny).engine(), RequestStream()
    looking_ahead(engine)
    engine.start(client, 0, EngineRequest([5], 9))
    engine.step()
    engine.start(client, 1, EngineRequest([5, 6], 1))
    engine.step()
    assert [[output.id for output in client.outputs.get_nowait()] for _ in range(2)] == [[0], [0, 1]]


def test_a_failed_device_ends_the_router_and_fails_no_request(tiny, monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nand some advice")

    parts, client = Parts(tiny), RequestStream()
    engine = parts.engine()
    monkeypatch.setattr(parts.kernels, "attend", fault)
    assert generate(engine, REQUESTS[:1])[0][0].finish is FinishReason.FAILED  # the device still answers
    monkeypatch.setattr(parts.kernels, "download", fault)
    engine.start(client, 0, REQUESTS[0])
    with pytest.raises(DeviceFailed, match=r"cpu has failed: CUDA error: .* encountered$"):
        engine.step()
    assert client.outputs.empty()
