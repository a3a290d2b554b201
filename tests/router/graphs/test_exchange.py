"""A decode step on several GPUs, with gloo standing in for NCCL. `make gpu-check` runs the real one."""

import collections
import itertools
import threading

import numpy as np
import pytest
import torch

from expertd.models.sublayers.feed_forward import SparseBlock
from expertd.planner.plan import WorkerLimits
from expertd.router.engine.core import RequestStream
from expertd.router.engine.sequence import EngineRequest, FinishReason
from expertd.weights.experts import expert_ids, slot_bytes
from expertd_kernels import Format
from expertd_kernels.on_device import frame_parts
from expertd_kernels.triton import device
from tests.support import graphs, models
from tests.support.engines import Parts, assert_same_answers, generate
from tests.support.exchange import cluster, stand_in_for_nccl
from tests.support.kernels import GPU, REFERENCE, triton_kernels

pytestmark = pytest.mark.skipif(GPU not in (None, "cpu"), reason="gloo moves only host tensors")

REQUESTS = [EngineRequest([5], 3, logprobs=3)]
QWEN3 = {"mlp_only_layers": [], "use_sliding_window": False, "attention_bias": False}


@pytest.fixture(autouse=True)
def gloo(monkeypatch):
    stand_in_for_nccl(monkeypatch)


@pytest.fixture(scope="module")
def expected(tiny):
    return generate(Parts(tiny, REFERENCE).engine(), REQUESTS)


def count_one_step(folder, remotes, monkeypatch):
    """What each thread's replays and waits came to, in a step whose graph had been checked."""
    counts = collections.defaultdict(collections.Counter)
    replay, to_host, launch = graphs.RecordedPiece.replay, device.to_host, device.launch

    def note(*kinds):
        counts[threading.current_thread().name].update(kinds)

    def counted_replay(piece):
        note("replay", *(call.kind for call in piece.calls))
        replay(piece)

    parts = Parts(folder, triton_kernels())
    with cluster(parts, remotes) as others, monkeypatch.context() as patch:
        patch.setattr(graphs.RecordedPiece, "replay", counted_replay)
        patch.setattr(device, "to_host", lambda tensors: (note("wait"), to_host(tensors))[1])
        patch.setattr(device, "launch", lambda *all, **named: (note("eager launch"), launch(*all, **named)))
        engine = parts.engine(graphs=True)
        engine.start(RequestStream(), 0, EngineRequest([5], 9, temperature=1.0, top_p=0.9))
        for _ in range(2):
            counts.clear()
            engine.step()
            of_router = counts["MainThread"].copy()  # the waits that follow are the test's own
            for worker in parts.workers:
                worker.executor.wait_for_calls()
            counts["MainThread"] = of_router
        frames = {remote.router_group.sent[-1] for remote in others}
    return counts, frames


@pytest.mark.parametrize("remotes", [0, 2])
@pytest.mark.slow
def test_a_qwen3_layer_takes_at_most_12_launches_and_a_step_one_wait(tmp_path, monkeypatch, remotes):
    monkeypatch.setattr("expertd.router.graphs.padded_step.TABLE_WIDTHS", (128,))  # so attention is split
    (one, _), (two, frames) = (
        count_one_step(
            models.save(
                models.build("qwen3_moe", num_hidden_layers=n, **QWEN3).bfloat16(), tmp_path / str(n)
            ),
            remotes,
            monkeypatch,
        )
        for n in (1, 2)
    )
    assert len(two) == 1 + remotes
    for name, step in two.items():
        layer, is_router = step - one[name], name == "MainThread"
        assert (step["replay"], step["wait"], step["eager launch"]) == (1, 1, 0)
        assert 0 < layer["launch"] <= (12 if is_router else 4)
        assert layer["transfer"] == (2 * remotes if is_router else 2)
    assert frames <= {((sum(frame_parts(1, 60, 3, Format.BFLOAT16)),), torch.float32)}  # 16 bits a value


def test_a_heartbeat_does_not_touch_the_device_during_a_step(tiny, monkeypatch):
    (worker,) = Parts(tiny, triton_kernels()).workers
    monkeypatch.setattr(device, "peek", lambda _: pytest.fail("the heartbeat could queue behind the step"))
    with worker.executor.holding(np.ones(16, bool)) as tables:
        assert tables and worker.stats().resident_experts == 16


class Killed(RuntimeError):
    pass


def kill_at(remote, point, armed, frozen):
    """A killed worker's connection closes at once. A frozen one is found by a missed heartbeat."""
    passed = itertools.count()

    def before(name, tensor):
        if armed() and next(passed) == point:
            if frozen:
                threading.Timer(0.2, remote.member.store.close, ["no heartbeat"]).start()
                remote.store.wait_closed()
            raise Killed

    remote.group.before = before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "point", "frozen", "uses_graphs"),
    [
        *((1, point, point % 2, True) for point in range(4)),  # each of two layers receives, and then sends
        *((0, point, False, True) for point in (2, 7, 9)),  # in the rehearsal, and in each run of the check
        *((1, point, False, False) for point in (0, 3)),
    ],
)
def test_a_worker_that_is_lost_in_mid_step_costs_only_that_step(
    tiny, expected, caplog, step, point, frozen, uses_graphs
):
    parts = Parts(tiny, triton_kernels())
    with cluster(parts, 2) as (doomed, survivor):
        engine = parts.engine(graphs=uses_graphs)
        kill_at(doomed, point, lambda: engine.steps == step, frozen)
        assert_same_answers(generate(engine, REQUESTS), expected)
        assert parts.membership.failovers == 1 and not survivor.member.store.reason
        assert doomed.router_group.freed.wait(10) and doomed.group.freed.wait(10)
    assert "eager" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("when", ["between steps", "in a capture"])
def test_a_loss_that_the_routing_table_shows_late_counts_once(tiny, expected, monkeypatch, when):
    """The thread that closes a store takes its time to come to the callback that removes the member."""

    def post_and_close(frame, sums):
        post_frame(frame, sums)
        if graphs.capturing():
            doomed.member.store.reason = "no heartbeat"

    def step():
        if when == "between steps" and engine.steps == 1:
            doomed.member.store.reason = "no heartbeat"
        type(engine).step(engine)

    parts = Parts(tiny, triton_kernels())
    with cluster(parts, 1) as (doomed,):
        engine, post_frame = parts.engine(graphs=True), doomed.member.link.post_frame
        engine.step = step
        if when == "in a capture":
            doomed.member.link.post_frame = post_and_close
        assert_same_answers(generate(engine, REQUESTS), expected)
        assert parts.membership.failovers == 1
        doomed.store.close("no heartbeat")


@pytest.mark.slow
def test_a_worker_captures_its_graph_once_the_other_router_has_left(tiny):
    parts, is_alone = Parts(tiny, triton_kernels()), threading.Event()
    with cluster(parts, 1, is_only_link=is_alone.is_set) as (remote,):
        engine = parts.engine(graphs=True)
        generate(engine, [EngineRequest([5], 1)])
        assert not remote.group._captured
        is_alone.set()
        generate(engine, [EngineRequest([5], 2)])
        assert remote.group._captured


def place(parts, *shards):
    members = parts.membership.table().members
    for member, shard in zip(members, shards, strict=True):
        member.load(shard)
    for member in members:
        parts.membership.refresh(member)


@pytest.mark.slow
def test_the_same_graphs_serve_a_new_placement(tiny, expected):
    parts = Parts(tiny, triton_kernels())
    with cluster(parts, 2):
        engine, keys = parts.engine(graphs=True), expert_ids([8, 8])
        generate(engine, [EngineRequest([5], 1)])
        captured = dict(engine._runner._captured)
        parts.workers[0].load([])  # the router has not heard of it yet
        assert_same_answers(generate(engine, REQUESTS), expected)
        place(parts, keys[11:], keys[:3], keys[3:11])
        before = [worker.stats() for worker in parts.workers]
        assert_same_answers(generate(engine, REQUESTS), expected)
        after = [worker.stats() for worker in parts.workers]
    assert engine._runner._captured == captured
    assert [one.resident_experts for one in after] == [5, 3, 8]
    assert [one.misses for one in after] == [one.misses for one in before]
    assert sum(one.rows for one in after) - sum(one.rows for one in before) == 3 * 2 * 3


@pytest.mark.slow
@pytest.mark.parametrize("why", ["offloaded", "another router"])
def test_a_worker_may_take_a_step_layer_by_layer(tiny, expected, monkeypatch, caplog, why):
    monkeypatch.setattr("expertd.router.graphs.padded_step.BATCH_SIZES", (2,))  # so that a row is padding
    parts = Parts(tiny, triton_kernels())
    options = {"limits": WorkerLimits(2 * slot_bytes(parts.layers))}
    with cluster(parts, 1, **options if why == "offloaded" else {"is_only_link": lambda: False}) as (remote,):
        place(parts, expert_ids([8, 8])[::2], expert_ids([8, 8])[1::2])
        outputs = generate(parts.engine(graphs=True), REQUESTS)
        assert remote.worker.stats().rows and not any(
            table.tally().any() for table in remote.worker.mover.tables
        )
    assert_same_answers(outputs, expected)
    assert "eager" not in caplog.text


@pytest.mark.slow
def test_a_router_that_fails_in_mid_step_keeps_its_workers(tiny, expected, monkeypatch):
    def fail_in_the_second(block, *arguments, call=SparseBlock.__call__):
        if block.index:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return call(block, *arguments)

    parts = Parts(tiny, triton_kernels())
    with cluster(parts, 2):
        engine = parts.engine()
        with monkeypatch.context() as patch:
            patch.setattr(SparseBlock, "__call__", fail_in_the_second)
            assert generate(engine, REQUESTS)[0][-1].finish is FinishReason.FAILED
        assert_same_answers(generate(engine, REQUESTS), expected)
        assert parts.membership.failovers == 0
