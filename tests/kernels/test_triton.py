"""What the property tests are too small to reach. Interpreted, or on the GPU that `make gpu-check` names."""

import numpy as np
import pytest
import torch

from expertd.router.engine.sequence import EngineRequest
from expertd_kernels import Activation, Batch, DeviceShare, ExpertShape, Format, KVShape, Share
from expertd_kernels.triton import device, experts, tiles
from tests.support import kernels as support
from tests.support import models
from tests.support.engines import Parts, generate
from tests.support.kernels import DTYPES, REFERENCE, floats, run_attention, run_experts, table_of

SHAPE = ExpertShape(3, 136, 150, 270, True, Activation.SILU)
TILES = {
    (dtype, tile) for dtype in DTYPES for room in (0, 1 << 20) for tile in tiles.expert_tiles(dtype, room)
}


@pytest.fixture(scope="module")
def kernels():
    return support.triton_kernels()


@pytest.fixture
def launched(monkeypatch):
    names, launch = [], device.launch
    monkeypatch.setattr(
        device, "launch", lambda k, *a, **c: (names.append(k.fn.__name__), launch(k, *a, **c))
    )
    return names


@pytest.mark.parametrize(("dtype", "tile"), sorted(TILES, key=str), ids=str)
def test_every_expert_tile(kernels, monkeypatch, dtype, tile):
    if support.GPU not in (None, "cpu") and tile not in tiles.expert_tiles(
        dtype, device.shared_memory(torch.device(0))
    ):
        pytest.skip("this GPU has too little shared memory for the tile")
    monkeypatch.setattr(experts, "expert_tile", lambda *_: tile)
    rng = np.random.default_rng(0)
    ids = rng.permutation([2] * (tile.rows + 3) + [0, -1])  # two tiles, one row, and an idle expert
    work = (
        support.experts(rng, SHAPE, dtype, bias=True),
        floats(rng, 9, 136),
        [rng.integers(0, 9, len(ids)), ids],
    )
    expected = run_experts(REFERENCE, SHAPE, *work)
    tolerance = 1e-4 + 2 * torch.finfo(dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(run_experts(kernels, SHAPE, *work), expected, rtol=0, atol=tolerance)


def test_launches_do_not_depend_on_the_number_of_experts(kernels, launched):
    rng = np.random.default_rng(0)
    for count, pairs in [(1, 1), (20, 1100)]:  # more pairs than one scan, and more tiles than one band
        shape = ExpertShape(count, 8, 8, 8, False, Activation.RELU)
        work = support.experts(rng, shape), floats(rng, 4, 8), rng.integers(0, [[4], [count]], (2, pairs))
        np.testing.assert_allclose(
            run_experts(kernels, shape, *work), run_experts(REFERENCE, shape, *work), atol=1e-5
        )
    assert launched == ["experts_up", "experts_down", "group_pairs", "experts_up", "experts_down"]


def test_an_expert_can_move_and_an_absent_one_is_refused(kernels):
    rng, shape = np.random.default_rng(0), ExpertShape(2, 8, 8, 8, True, Activation.SILU)
    weights = support.experts(rng, shape)
    table, x = table_of(kernels, shape, weights), kernels.upload(floats(rng, 1, 8))

    def run(row, expert):
        return kernels.experts(Share(x, np.int32([[row], [expert]])), table).tolist()

    first = run(0, 0)
    table.drop(0)
    table.put(1, weights[0])
    assert run(0, 1) == first
    for pair, message in [
        ((0, 0), "expert 0 is not in"),
        ((0, 2), "expert 2 is not in"),
        ((1, 1), "row is outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(*pair)


@pytest.mark.parametrize("kind", [Share, DeviceShare])
def test_pairs_on_the_device_are_counted_there_and_never_fetched(kernels, monkeypatch, kind):
    rng, shape = np.random.default_rng(0), ExpertShape(2, 8, 8, 8, True, Activation.SILU)
    weights, x, pairs = support.experts(rng, shape), floats(rng, 2, 8), np.int32([[0, 1, 1], [1, 1, -1]])
    table = table_of(kernels, shape, weights)
    with monkeypatch.context() as patch:
        patch.setattr(device, "to_host", lambda _: pytest.fail("the host waited for the device"))
        y = kernels.experts(kind(kernels.upload(x), kernels.upload(pairs)), table)
    expected = run_experts(REFERENCE, shape, weights, x, pairs)
    np.testing.assert_allclose(kernels.download(y), expected, atol=1e-5)
    assert table.tally().tolist() == [[0, 0], [1, 2]]


@pytest.mark.parametrize("window", [None, 100])
def test_a_long_decode_is_split_between_programs(kernels, launched, window):
    shape, qkv = KVShape(1, 16, window), [floats(np.random.default_rng(0), 530, 48)]
    expected = run_attention(REFERENCE, shape, Format.FLOAT32, qkv, [[530]], 8)[0]
    cache = kernels.kv_cache(shape, Format.FLOAT32, 34)
    cache.blocks.fill_(torch.nan)  # what an earlier request left must not be read
    angles = np.outer(np.arange(530), 0.7 ** np.arange(8))
    cos, sin = (kernels.upload(f(angles).astype(np.float32)) for f in (np.cos, np.sin))
    if support.GPU in (None, "cpu"):  # the interpreter would take a minute over the prompt
        filled = REFERENCE.kv_cache(shape, Format.FLOAT32, 34)
        REFERENCE.attend(torch.tensor(qkv[0]), filled, Batch(*indices(REFERENCE, 0, 530), cos, sin), 0.25)
        cache.blocks.flatten(0, 1)[:528] = filled.blocks.permute(1, 2, 0, 3, 4).flatten(0, 1)[:528]
    else:
        kernels.attend(
            kernels.upload(qkv[0][:528]), cache, Batch(*indices(kernels, 0, 528), cos[:528], sin[:528]), 0.25
        )
    out = kernels.attend(
        kernels.upload(qkv[0][528:]), cache, Batch(*indices(kernels, 528, 530), cos[528:], sin[528:]), 0.25
    )
    np.testing.assert_allclose(kernels.download(out), expected[528:], atol=2e-5)
    assert launched[-1] == "merge_splits"


def indices(kernels, start, end, blocks=range(34)):
    return [kernels.upload(np.int32(values)) for values in ([0, end - start], [end], [blocks])]


def test_offsets_beyond_two_billion_elements(kernels):
    rng, shape = np.random.default_rng(0), ExpertShape(1, 128, 16, 16, True, Activation.SILU)
    table = table_of(kernels, shape, support.experts(rng, shape, torch.float16))
    x = torch.empty(2**24 + 2, 128, dtype=torch.float16, device=kernels.device)
    x[0] = x[-1] = kernels.upload(floats(rng, 128))
    near, far = kernels.experts(Share(x, np.int32([[0, len(x) - 1], [0, 0]])), table).tolist()
    assert near == far and any(near)
    del x

    cache, qkv = (
        kernels.kv_cache(KVShape(1, 64), Format.FLOAT16, 2**20 + 2),
        kernels.upload(floats(rng, 3, 192)),
    )
    angles = kernels.upload(floats(rng, 3, 32))
    near, far = (
        kernels.attend(qkv, cache, Batch(*indices(kernels, 0, 3, [b]), angles, angles), 0.1)
        for b in (0, 2**20 + 1)
    )
    assert near.tolist() == far.tolist()
    assert cache.blocks[-1, :3].tolist() == cache.blocks[0, :3].tolist()


@pytest.mark.parametrize(
    ("family", "workers"),
    [
        ("granitemoe", 1),
        ("gpt_oss", 3),
        ("deepseek_v3", 1),
        ("qwen4_exp", 1),
        ("nemotron_h", 1),
        ("gemma4", 1),
    ],
)
@pytest.mark.slow
def test_a_model_matches_transformers(kernels, tmp_path, family, workers):
    model, prompt = models.build(family), models.random_tokens(0, 23)
    parts = Parts(models.save(model, tmp_path), kernels, workers)
    (outputs,) = generate(
        parts.engine(), [EngineRequest(prompt, 2, temperature=1.0, logprobs=0, score_prompt=True)]
    )
    tokens = prompt + [output.token for output in outputs]
    scores = [score.logprob for score in (*outputs[0].prompt_scores, *(output.score for output in outputs))]
    expected = models.oracle_logits(model, tokens).log_softmax(1)[range(24), tokens[1:]]
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-4)
    stats, layers = [worker.stats() for worker in parts.workers], len(parts.layers)
    assert sum(s.rows for s in stats) == 24 * layers * 3
    assert 2 * layers * 3 <= sum(s.hits for s in stats) <= layers * (8 + 3)
