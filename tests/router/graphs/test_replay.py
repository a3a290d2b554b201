"""A step that is replayed on new inputs equals an eager one, and a graph that does not is caught."""

import numpy as np
import pytest
import torch

from expertd.models.sublayers.feed_forward import SparseBlock
from expertd.planner.plan import WorkerLimits
from expertd.router.engine.buffers import InputBuffers
from expertd.router.engine.sequence import EngineRequest
from expertd.router.graphs.decode_runner import DecodeRunner
from expertd.weights.experts import expert_ids, slot_bytes
from expertd.worker.compute import ExpertExecutor
from expertd_kernels import Activation, Expert, ExpertShape, Format
from expertd_kernels.on_device import PairMask
from expertd_kernels.triton import TritonKernels
from expertd_kernels.triton.graphs import PiecewiseGraph
from tests.support import models
from tests.support.encodings import ENCODINGS, name_of, random_weight
from tests.support.engines import Parts, assert_same_answers, generate
from tests.support.kernels import GPU, REFERENCE, floats, table_of, triton_kernels
from tests.support.speculation import Foresight, speculating

# Three rows and then two share a graph. The first request goes on alone, into a second block.
REQUESTS = [
    EngineRequest(models.random_tokens(0, 14), 5, temperature=1.0, top_p=0.9, seed=1, logprobs=3),
    EngineRequest(models.random_tokens(1, 1), 3, logprobs=3, return_experts=True),
    EngineRequest(models.random_tokens(2, 2), 2, logprobs=3),
]
SHORT = [EngineRequest([5], 2, logprobs=3)]


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], PiecewiseGraph.replay
    monkeypatch.setattr(PiecewiseGraph, "replay", lambda graph: (graphs.append(graph), replay(graph)))
    return graphs


def shadow(engine, before_each=lambda: None):
    """Has decode steps run again, unpadded and kernel by kernel. Gives the two runs' scores.

    Every other step is the first of its graph, which the runner compares itself.
    """
    runner, pairs = engine._runner, []
    prepare = runner.prepare

    def both(chunks):
        replayed, eager = prepare(chunks), runner._eager.prepare(chunks)

        def execute(experts, meanwhile):
            if engine.steps % 2:
                return replayed(experts, meanwhile)
            before_each()
            for state in runner._eager.states:  # what padding reads and writes must reach no real row
                cache = getattr(state, "cache", state)
                if hasattr(cache, "blocks"):
                    cache.blocks[-1] = torch.nan
            runner._logits[:] = torch.nan
            runs = replayed(experts, meanwhile), eager(experts, meanwhile)
            pairs.append([[one.sampled.score.top_logprobs for one in run] for run in runs])
            return runs[0]

        return execute if all(chunk.end - chunk.start == 1 for chunk in chunks) else eager

    runner.prepare = both
    return pairs


def move_experts(parts):
    worker, keys = parts.workers[0], expert_ids([layer.shape.experts for layer in parts.layers])
    before = dict(worker._cache)
    worker.load(keys[:1])
    worker.load(keys[::-1])
    assert dict(worker._cache) != before


@pytest.mark.slow
@pytest.mark.parametrize("family", models.FAMILIES)
def test_replays_equal_eager_steps(family, tmp_path, replays, caplog):
    folder = models.save(models.build(family), tmp_path)
    parts = Parts(folder, triton_kernels())
    engine = parts.engine(graphs=True)
    pairs = shadow(engine, lambda: len(pairs) == 1 and move_experts(parts))
    assert_same_answers(generate(engine, REQUESTS), generate(Parts(folder, REFERENCE).engine(), REQUESTS))
    assert [len(replayed) for replayed, _ in pairs] == [2, 1]
    for replayed, eager in pairs:
        np.testing.assert_allclose(replayed, eager, rtol=0, atol=1e-4)
    assert (len(set(replays)), len(replays)) == (2, 2 + 4) and "eager" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ENCODINGS, ids=name_of)
def test_products_in_every_format_are_replayed_on_new_inputs(encoding):
    kernels, rng, width = triton_kernels(), np.random.default_rng(0), max(encoding.format.traits.values, 32)
    up, down = (random_weight(rng, rows, width, encoding) for rows in (width, 8))
    shape = ExpertShape(2, width, width, 8, False, Activation.RELU)
    table, matrix = table_of(kernels, shape, [Expert(None, up, down)] * 2), kernels.matrix(up)
    ids, weights, *mask = map(
        kernels.upload, (np.int32([[0]]), floats(rng, 1, 1), np.int32([1, 1]), np.int32([1]))
    )

    def step():
        x = kernels.linear(kernels.embed(matrix, ids[0], 1.0), matrix)
        return kernels.sum_experts(kernels.owned_experts(x, ids, PairMask(*mask), table), weights, None)

    first, graph = step().tolist(), kernels.new_graph()
    with graph.capturing():
        y = step()
    ids += 1
    graph.replay()
    assert first != y.tolist() == step().tolist()


@pytest.mark.slow
def test_a_quantised_model_is_replayed(tmp_path, replays, caplog):
    folder = models.save(models.build("qwen2_moe").bfloat16(), tmp_path)
    parts = Parts(folder, triton_kernels(), quantize=Format.INT4)
    assert_same_answers(generate(parts.engine(graphs=True), SHORT), generate(parts.engine(), SHORT), 0)
    assert len(replays) == 1 + 2 and "eager" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2], ids=["offloaded", "two workers"])
def test_a_graph_is_cut_where_the_host_deals_the_pairs(tiny, workers, replays, caplog):
    reference = Parts(tiny, REFERENCE)
    limits = WorkerLimits(5 * slot_bytes(reference.layers)) if workers == 1 else None
    parts = Parts(tiny, triton_kernels(), workers, limits)
    assert_same_answers(
        generate(parts.engine(graphs=True), REQUESTS[1:]), generate(reference.engine(), REQUESTS[1:])
    )
    assert [len(graph._calls) for graph in replays] == [3 + 2] * 4 and "eager" not in caplog.text
    assert sum(worker.stats().rows for worker in parts.workers) == reference.workers[0].stats().rows


def stale_address(monkeypatch):
    """The inputs move to new memory at each step, and the old is kept."""
    write, kept = InputBuffers.write, []

    def moved(buffers, gathered):
        kept.append(buffers._ints)
        buffers._ints = buffers._ints.clone()
        write(buffers, gathered)

    monkeypatch.setattr(InputBuffers, "write", moved)


def before_each_block(plant):
    def patch(monkeypatch):
        call = SparseBlock.__call__
        monkeypatch.setattr(
            SparseBlock, "__call__", lambda self, x, *rest: (plant(self, x), call(self, x, *rest))[1]
        )

    return patch


def stale_settings(monkeypatch):
    draw, kept = TritonKernels.draw, []

    def from_the_first(kernels, logits, settings):
        kept.append(kernels.upload(np.float32([[1e4, 0, 1, 0.99, 0]])) if not kept else None)
        return draw(kernels, logits, kept[0] if len(kept) == 2 else settings)

    monkeypatch.setattr(TritonKernels, "draw", from_the_first)


@pytest.mark.parametrize(
    ("plant", "warning"),
    [
        (stale_address, "its logits differ"),
        pytest.param(stale_settings, "its tokens do not follow", marks=pytest.mark.slow),
        (before_each_block(lambda block, x: block._kernels.download(x)), "a download cannot be captured"),
        pytest.param(
            before_each_block(lambda block, x: block._kernels.upload(np.ones(1))),
            "an upload cannot be captured",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            before_each_block(lambda block, x: float(x[0, 0])),
            "the host reads a tensor",
            marks=[pytest.mark.slow, pytest.mark.skipif(GPU not in (None, "cpu"), reason="it spoils torch")],
        ),
    ],
    ids=["stale address", "stale settings", "download", "upload", "host read"],
)
def test_a_faulty_graph_falls_back_to_eager_with_a_warning(tiny, monkeypatch, caplog, plant, warning):
    request = [EngineRequest([5], 2, logprobs=3)]
    expected = generate(Parts(tiny, REFERENCE).engine(), request)
    plant(monkeypatch)
    assert_same_answers(generate(Parts(tiny, triton_kernels()).engine(graphs=True), request), expected)
    (record,) = caplog.records
    assert "falls back to eager" in record.message and warning in record.message


@pytest.mark.skipif(GPU not in (None, "cpu"), reason="a GPU would not notice")
def test_the_recording_notices_freed_memory():
    kernels = triton_kernels()
    graph, x = kernels.new_graph(), kernels.zeros(1, 4)
    with graph.capturing():
        y = x + 1
    graph.replay()
    assert y.tolist() == [[1] * 4]
    del x
    with pytest.raises(AssertionError, match="freed memory"):
        graph.replay()


@pytest.mark.slow
def test_an_idle_engine_captures_and_checks_every_graph_and_leaves_no_trace(tiny, replays, monkeypatch):
    parts = Parts(tiny, triton_kernels())
    engine = parts.engine(blocks=2, running=2, graphs=True)
    while not engine.is_warm:
        engine.step()
    assert len(set(replays)) == len(replays) == 4 and parts.workers[0].stats().rows == 0
    monkeypatch.setattr(DecodeRunner, "_capture", lambda *_: pytest.fail("a graph was missing"))
    assert_same_answers(generate(engine, SHORT), generate(Parts(tiny, REFERENCE).engine(), SHORT))


@pytest.mark.parametrize("uses_graphs", [True, False])
def test_a_warm_up_that_fails_ends(tiny, monkeypatch, caplog, uses_graphs):
    def no_room(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    engine = Parts(tiny, triton_kernels()).engine(graphs=uses_graphs)
    monkeypatch.setattr(ExpertExecutor, "holding", no_room)
    for _ in range(4):
        engine.step()
    assert engine.is_warm and "a warm-up step failed" in caplog.text


def test_graphs_can_be_turned_off(tiny, replays):
    engine = Parts(tiny, triton_kernels()).engine(graphs=False)
    assert_same_answers(generate(engine, SHORT), generate(Parts(tiny, REFERENCE).engine(), SHORT))
    assert not replays


@pytest.mark.slow
def test_steps_with_drafts_run_eagerly_between_replays(tiny, replays):
    requests = [EngineRequest([5, 6], 9, temperature=1.0, seed=1, logprobs=3, return_experts=True)]
    expected, engine = (
        generate(Parts(tiny).engine(), requests),
        Parts(tiny, triton_kernels()).engine(graphs=True),
    )
    policy = speculating(engine, Foresight(requests, expected, errors=0))._speculation._policy
    policy.lengths = lambda chances, _: [2 * (engine.steps % 2 == 0)]
    assert_same_answers(generate(engine, requests), expected)
    assert (engine.steps, engine.accepted_tokens, len(replays)) == (5, 4, 1 + 2)
