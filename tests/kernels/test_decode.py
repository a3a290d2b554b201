"""The fused and split kernels of a decode step. Interpreted, or on the GPU that EXPERTD_TEST_DEVICE names."""

import numpy as np
import pytest
import torch

from expertd_kernels import (
    WHOLE,
    Activation,
    Batch,
    Encoding,
    Expert,
    ExpertShape,
    Format,
    HeadNorms,
    KVShape,
    Norm,
)
from expertd_kernels.on_device import PairMask
from expertd_kernels.reference import Dense, ReferenceKernels
from expertd_kernels.triton import chip, device
from tests.support import kernels as support
from tests.support.encodings import name_of, random_weight
from tests.support.kernels import REFERENCE, floats, table_of, weight

FLOAT8 = Encoding(Format.FLOAT8, (128, 128), Format.FLOAT32)
# An H100 sums the products of one block in about 14 bits. The interpreter sums them in float32.
FLOAT8_SUMS = 2**-18 if device.INTERPRETED else 2**-11
needs_float8 = pytest.mark.skipif(
    not device.INTERPRETED and not chip.has_float8_cores(torch.device(support.GPU)), reason="it needs sm_89"
)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def kernels():
    return support.triton_kernels(float8_products=device.INTERPRETED or None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def launches(monkeypatch):
    """The name and the number of programs of each launch."""
    seen, launch = [], device.launch

    def note(kernel, grid, *arguments, **constants):
        seen.append((kernel.fn.__name__, grid[0]))
        launch(kernel, grid, *arguments, **constants)

    monkeypatch.setattr(device, "launch", note)
    return seen


def both(kernels, run):
    return [one.download(run(one)) for one in (kernels, REFERENCE)]


def run_owned(kernels, table, x, ids, owned, rows):
    mask = PairMask(kernels.upload(np.int32(owned)), kernels.upload(np.int32([rows])))
    return kernels.download(
        kernels.owned_experts(kernels.upload(x), kernels.upload(np.int32(ids)), mask, table)
    )


@pytest.mark.parametrize(("tokens", "top_k"), [(3, 2), (13, 2), pytest.param(20, 8, marks=slow)])
def test_owned_experts_are_masked_and_counted(kernels, launches, rng, tokens, top_k):
    shape, owned = ExpertShape(12, 20, 9, 13, True, Activation.SILU), [1, 0, 1] + [0] * 9
    weights, x = support.experts(rng, shape, bias=True), floats(rng, tokens, 20)
    ids = rng.choice([-1, 0, 1, 2, 12], (tokens, top_k), p=[0.1, 0.5, 0.1, 0.2, 0.1])
    ids[:2, :2], x[-1] = [[2, 1], [0, 2]], np.nan
    ids[2:11] = 0  # more than one tile
    tables = {one: table_of(one, shape, weights) for one in (kernels, REFERENCE)}
    tables[kernels].drop(1)
    actual, expected = (run_owned(*one, x, ids, owned, tokens - 1) for one in tables.items())
    np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=False)
    assert tables[kernels].tally().tolist() == [
        [owned[e], owned[e] * (ids[:-1] == e).sum()] for e in range(12)
    ]
    assert len(launches) == (3 if ids.size > 128 else 2)


@slow
def test_an_expert_is_split_along_k_and_its_counters_reset(kernels, launches, rng):
    shape = ExpertShape(1, 520, 530, 9, False, Activation.SILU)
    weights, x = support.experts(rng, shape, bias=True), floats(rng, 1, 520)
    table = table_of(kernels, shape, weights)
    expected = REFERENCE.dense_expert(torch.tensor(x), table_of(REFERENCE, shape, weights))
    parts = run_owned(kernels, table, x, [[0]], [1], 1)
    assert parts.shape == (1, 1, 2, 9) and launches == [("experts_up", 18), ("experts_down", 2)]
    np.testing.assert_allclose(parts.sum(2)[0], expected, atol=1e-5)
    whole = kernels.dense_expert(kernels.upload(x), table)
    np.testing.assert_allclose(kernels.download(whole), expected, atol=1e-5)


def test_a_gated_expert_is_split_too(kernels, launches, rng):
    shape = ExpertShape(1, 2050, 9, 5, True, Activation.SILU)
    weights, x = support.experts(rng, shape, torch.float16), floats(rng, 2, 2050)
    actual, expected = both(kernels, lambda k: k.dense_expert(k.upload(x), table_of(k, shape, weights)))
    np.testing.assert_allclose(actual, expected, atol=2 * 2**-10 * np.abs(expected).max())
    assert launches == [("experts_up", 2), ("experts_down", 1)]


@pytest.mark.parametrize(("own", "others", "adds"), [(True, 0, True), (False, 2, False), (True, 17, True)])
def test_the_sum_of_experts(kernels, rng, own, others, adds):
    outputs, weights, into = floats(rng, 2, 9, 2, 130), floats(rng, 2, 9), floats(rng, 2, 130)
    sums = floats(rng, others, 3, 140).astype(np.float16)

    def run(k):
        theirs = k.upload(sums)[:, :2, :130] if others else None
        theirs = theirs.float() if others and k is REFERENCE else theirs
        given = k.upload(outputs) if own else None, k.upload(weights), theirs
        return k.sum_experts(*given, k.upload(into) if adds else None, 0.7)

    np.testing.assert_allclose(*both(kernels, run), atol=1e-5)


def test_a_narrow_product_is_split_with_its_norm_and_gives_the_same_bits_again(kernels, launches, rng):
    x, w, gain = floats(rng, 2, 304), weight(rng, 7, 272, bias=True), floats(rng, 272)
    matrices = {one: one.matrix(w) for one in (kernels, REFERENCE)}

    def run(k):
        return k.linear(k.upload(x)[:, 16:288], matrices[k], Norm(k.upload(gain), 1e-5), 0.5)

    actual, expected = both(kernels, run)
    np.testing.assert_allclose(actual, expected, atol=2e-5)
    launches.clear()
    np.testing.assert_array_equal(kernels.download(run(kernels)), actual)
    assert launches == [("linear_tiles", 2)]


def test_rows_outside_float16s_range_are_normalised(kernels, rng):
    x, w = floats(rng, 2, 40) * np.float32([[1e7], [1e-9]]), weight(rng, 5, 40, torch.float16)
    gain = floats(rng, 40)
    results = both(kernels, lambda k: k.linear(k.upload(x), k.matrix(w), Norm(k.upload(gain), 0.0)))
    np.testing.assert_allclose(*results, atol=4 * 2**-10)


def test_each_heads_product_is_not_rounded(kernels, rng):
    x, w = rng.integers(-99, 99, (2, 3, 32)).astype(np.float32), weight(rng, 15, 16, torch.bfloat16)
    results = both(kernels, lambda k: k.linear_heads(k.upload(x)[..., :16], k.matrix(w)))
    np.testing.assert_allclose(*results, atol=1e-4)


def test_stacked_matrices_of_one_encoding_share_a_launch(kernels, launches, rng):
    stack = [random_weight(rng, rows, 64, Encoding(Format.Q8_0), bias=True) for rows in (33, 5, 7)]
    x = floats(rng, 2, 64)
    np.testing.assert_allclose(
        *both(kernels, lambda k: k.linear(k.upload(x), k.matrix(*stack))), atol=4 * 2**-7
    )
    assert launches[-1] == ("linear_tiles", 4)


def test_a_stack_fills_one_output_in_a_prefill(kernels, rng):
    x = floats(rng, 65, 32)
    stack = weight(rng, 5, 32, bias=True), random_weight(rng, 6, 32, Encoding(Format.Q8_0))
    results = both(kernels, lambda k: k.linear(k.upload(x), k.matrix(*stack), None, 0.5))
    np.testing.assert_allclose(*results, atol=4 * 2**-7)


def test_a_view_is_normalised_where_it_lies(kernels, rng):
    x, gain = floats(rng, 2, 64), floats(rng, 16)
    results = both(kernels, lambda k: k.normalize(k.upload(x)[:, 16:48], Norm(k.upload(gain), 1e-6)))
    np.testing.assert_allclose(*results, atol=2e-5)


@pytest.mark.parametrize("name", support.implementations())
@pytest.mark.parametrize("present", [(1, 1, 0), (0, 1, 1)])
def test_attention_normalises_each_head(rng, name, present):
    kernels, shape = support.implementations()[name](), KVShape(2, 10)
    qkv, gains, angles = floats(rng, 3, 8, 10), floats(rng, 3, 10), floats(rng, 3, 4)
    normed = qkv.copy()
    for part in np.flatnonzero(present):
        heads = normed[:, (slice(4), slice(4, 6), slice(6, 8))[part]]
        heads *= gains[part] / np.sqrt(np.square(heads).mean(2, keepdims=True) + part / 10)

    def run(k, rows, norms=None):
        arrays = *map(np.int32, ([0, 3], [3], [[0]])), np.cos(angles), np.sin(angles)
        cache, batch = k.kv_cache(shape, Format.FLOAT32, 1), Batch(*map(k.upload, arrays))
        return k.download(k.attend(k.upload(rows.reshape(3, -1)), cache, batch, 0.3, None, None, norms))

    norms = HeadNorms(*(Norm(kernels.upload(gains[n]), n / 10) if present[n] else None for n in range(3)))
    np.testing.assert_allclose(run(kernels, qkv, norms), run(REFERENCE, normed), atol=2e-5)


def to_float8(x):
    """Each row's blocks of 128 are scaled by a power of two, so that their largest is in [128, 256)."""
    blocks = []
    for block in x.bfloat16().float().split(128, 1):
        scales = 2.0 ** (block.abs().amax(1, keepdim=True).frexp().exponent - 8)
        blocks.append((block / scales).to(torch.float8_e4m3fn).float() * scales)
    return torch.cat(blocks, 1)


class Float8Dense(Dense):
    def __call__(self, x):
        return super().__call__(to_float8(x))


class Float8Reference(ReferenceKernels):
    def matrix(self, weight, *below):
        return Float8Dense(*super().matrix(weight, *below))


@needs_float8
@pytest.mark.parametrize(
    ("encoding", "tokens"), [(FLOAT8, 3), (Encoding(Format.FLOAT8, (1, WHOLE), Format.BFLOAT16), 65)]
)
def test_a_float8_product_rounds_as_its_oracle_does(kernels, rng, encoding, tokens):
    w = random_weight(rng, 131 if tokens == 3 else 9, 200, encoding)
    x = floats(rng, tokens, 200) * np.float32(10 ** rng.uniform(-3, 3, (tokens, 200)))
    x[1, :128], x[2] = 0, x[2] * 1e-20
    actual = kernels.download(kernels.linear(kernels.upload(x), kernels.matrix(w)))
    errors = np.abs(actual - to_float8(torch.tensor(x)).numpy() @ w.widened().T)
    assert (errors <= FLOAT8_SUMS * np.abs(x) @ np.abs(w.widened()).T).all(), name_of(encoding)


@needs_float8
@pytest.mark.parametrize("tokens", [2, pytest.param(20, marks=slow)])
def test_float8_experts_round_as_their_oracle_does(kernels, rng, tokens):
    shape, oracle = ExpertShape(1, 200, 70, 9, True, Activation.SILU), Float8Reference()
    expert = Expert(
        *(random_weight(rng, *size, FLOAT8, bias=True) for size in [(70, 200), (70, 200), (9, 70)])
    )
    x = floats(rng, tokens, 200)
    actual, expected, unrounded = (
        one.download(one.dense_expert(one.upload(x), table_of(one, shape, [expert])))
        for one in (kernels, oracle, REFERENCE)
    )
    # The sums' error tips a share of the intermediate values, 2**4 times that error, by a whole step of E4M3.
    tipped = (2**4 * FLOAT8_SUMS) ** 0.5 * 2**-3
    assert np.linalg.norm(actual - expected) < 2 * tipped * np.linalg.norm(expected)
    assert np.linalg.norm(actual - unrounded) < 3 * 2**-4 * np.linalg.norm(expected)
