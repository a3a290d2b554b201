"""A step as two micro-batches: it changes no bit, and is used only where it gains."""

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from expertd.hardware.topology import Location
from expertd.links.base import LinkError
from expertd.router.dispatch import overlap
from expertd.router.dispatch.overlap import OverlapChooser
from expertd.router.engine.sequence import EngineRequest, FinishReason
from tests.support import models
from tests.support.engines import Parts, bits, generate

REQUESTS = [
    EngineRequest(
        models.random_tokens(n % 2, 9 + 23 * n),  # some share a prefix, and so leave snapshots
        max_tokens=6,
        temperature=1.0,
        seed=n,
        logprobs=1,
        score_prompt=n == 3,
        return_prompt_experts=n == 2,
    )
    for n in range(5)
]


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(OverlapChooser, "step", lambda _, tokens, __: contextlib.nullcontext(tokens > 1))


@pytest.mark.parametrize("family", ["granitemoe", "gemma4", "qwen4_exp", "nemotron_h", "deepseek_v3"])
def test_it_changes_no_bit_with_a_cold_or_a_warm_cache(family, tmp_path, always):
    def answers(engine):
        return [(bits(one), one[0].prompt_routes) for _ in range(2) for one in generate(engine, REQUESTS)]

    parts = Parts(models.save(models.build(family), tmp_path), workers=2)
    expected, calls = answers(parts.engine(max_batch_tokens=64)), parts.membership.calls
    assert answers(parts.engine(max_batch_tokens=64, overlap=True)) == expected
    assert parts.membership.calls > 2.8 * calls


def test_one_micro_batchs_attention_runs_while_the_others_call_is_open(tiny, always, monkeypatch):
    def logged(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (events.append(name), method(*a, **k))[1])

    parts, events = Parts(tiny), []
    for owner, name in [
        (parts.kernels, "attend"),
        *((parts.membership.present()[0].link, n) for n in ("post", "collect")),
    ]:
        logged(owner, name)
    generate(parts.engine(overlap=True), [EngineRequest([1] * 20, 1)])
    assert events == ["attend", "post", *["attend", "collect", "post"] * 3, "collect"]


@pytest.mark.parametrize("at", range(4))
def test_a_worker_that_is_lost_at_any_call_changes_no_bit(tiny, always, monkeypatch, at):
    def fail_once():
        if next(calls) == at:
            raise LinkError("killed")
        return collect()

    parts, calls = Parts(tiny, workers=2), itertools.count()
    expected, doomed = list(map(bits, generate(parts.engine(), REQUESTS))), parts.membership.present()[1]
    collect, doomed.link.collect = doomed.link.collect, fail_once
    monkeypatch.setattr("expertd.router.cluster.membership._REASON_SECONDS", 0)
    assert list(map(bits, generate(parts.engine(overlap=True), REQUESTS))) == expected
    assert parts.membership.failovers == 1


def test_a_failure_in_one_micro_batch_leaves_no_call_open(tiny, always, monkeypatch):
    def fail_in_the_second(*arguments, **options):
        if next(calls) == 1:
            raise MemoryError
        return attend(*arguments, **options)

    parts, calls = Parts(tiny), itertools.count()
    attend = parts.kernels.attend
    monkeypatch.setattr(parts.kernels, "attend", fail_in_the_second)
    assert generate(parts.engine(overlap=True), REQUESTS[:1])[0][-1].finish is FinishReason.FAILED
    assert not parts.membership.present()[0].link._posted


@pytest.mark.parametrize(
    ("competes", "cost", "overlapped"), [(False, 0.8, 195), (False, 1.1, 5), (True, 0.8, 0)]
)
def test_it_is_used_where_it_gains_and_tried_now_and_then_elsewhere(monkeypatch, competes, cost, overlapped):
    clock, table = SimpleNamespace(now=0.0), SimpleNamespace(members=(SimpleNamespace(competes=competes),))
    monkeypatch.setattr(overlap, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    chooser, chosen = OverlapChooser(SimpleNamespace(current_table=table)), []
    for _ in range(200):
        with chooser.step(64, 64) as overlaps:
            clock.now += cost if overlaps else 1
        chosen.append(overlaps)
    assert sum(chosen) == overlapped


@pytest.mark.parametrize(("capacity", "tried"), [(16, True), (15, False)])
def test_a_prefill_that_would_read_offloaded_experts_twice_is_not_tried(capacity, tried):
    member = SimpleNamespace(competes=False, stats=SimpleNamespace(capacity=capacity))
    table = SimpleNamespace(members=(member,), placed=np.ones((1, 16), bool))
    with OverlapChooser(SimpleNamespace(current_table=table)).step(64, 1) as overlaps:
        assert overlaps is tried


@pytest.mark.parametrize(
    ("worker", "competes"),
    [
        (Location("host net2", "", frozenset({1, 2})), True),
        (Location("host net2", "", frozenset({2, 3})), False),
        (Location("host net1"), True),  # a released worker does not name its cores
        (Location("other net1", "", frozenset({0, 1})), False),
        (Location("host net1", "GPU-1", frozenset({0, 1})), False),
    ],
)
def test_a_worker_competes_if_it_may_use_the_routers_cores(worker, competes):
    assert worker.competes_with(Location("host net1", "", frozenset({0, 1}))) is competes
