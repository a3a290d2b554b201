"""FP8, Q4_K and latent attention at DeepSeek V3's sizes. Only `gpu-check` runs these."""

import numpy as np
import pytest

from expertd_kernels import Activation, Encoding, Expert, ExpertShape, Format, KVShape
from expertd_kernels.on_device import PairMask
from tests.support import kernels as support
from tests.support.encodings import name_of, random_weight
from tests.support.kernels import GPU, REFERENCE, floats, run_attention, run_experts, table_of

pytestmark = pytest.mark.skipif(GPU is None, reason="the interpreter would take hours")

# A rehearsal tries the tests themselves, at toy sizes.
WIDTH, INNER, HEADS, PROMPT = (256, 256, 2, 20) if GPU == "cpu" else (7168, 2048, 128, 600)
# The error's norm as a part of the result's. FP8 tensor cores also round the rows, to 3 bits.
TOLERANCES = {Encoding(Format.FLOAT8, (128, 128), Format.FLOAT32): 0.08, Encoding(Format.Q4_K): 0.01}
SHAPE = ExpertShape(2, WIDTH, INNER, WIDTH, True, Activation.SILU)
each_encoding = pytest.mark.parametrize("encoding", TOLERANCES, ids=name_of)


@pytest.fixture(scope="module")
def kernels():
    return support.triton_kernels(float8_products=None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_rows_close(actual, expected, tolerance):
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < tolerance


@each_encoding
def test_experts_in_a_prefill_and_in_a_decode(kernels, rng, encoding):
    sizes = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)
    experts = [Expert(*(random_weight(rng, *size, encoding) for size in sizes)) for _ in range(2)]
    x, pairs = floats(rng, PROMPT, WIDTH), np.int32([np.arange(2 * PROMPT) // 2, np.arange(2 * PROMPT) % 2])
    actual, expected = (run_experts(one, SHAPE, experts, x, pairs) for one in (kernels, REFERENCE))
    assert_rows_close(actual, expected, TOLERANCES[encoding])

    table, upload = table_of(kernels, SHAPE, experts), kernels.upload
    table.flush()
    for rows in (1, 16):
        mask = PairMask(upload(np.int32([1, 1])), upload(np.int32([rows])))
        parts = kernels.owned_experts(upload(x[:rows]), upload(np.int32([[0, 1]] * rows)), mask, table)
        actual = kernels.download(parts).sum(2).reshape(-1, WIDTH)
        assert_rows_close(actual, expected[: 2 * rows], TOLERANCES[encoding])


@each_encoding
def test_a_dense_product(kernels, rng, encoding):
    weight, x = random_weight(rng, INNER + 64, WIDTH, encoding), floats(rng, PROMPT, WIDTH)
    expected, matrix = x @ weight.widened().T, kernels.matrix(weight)
    for rows in (1, PROMPT):
        actual = kernels.download(kernels.linear(kernels.upload(x[:rows]), matrix))
        assert_rows_close(actual, expected[:rows], TOLERANCES[encoding])


def test_latent_attention_in_a_prefill_and_in_a_long_decode(kernels, rng):
    shape, lengths = KVShape(1, 64 + 512, latent_dim=512), (PROMPT, 3)
    sequences = [floats(rng, length, (HEADS + 1) * shape.head_dim) for length in lengths]
    steps = [(PROMPT - 2, 2), (1, 1), (1, 0)]
    actual = run_attention(kernels, shape, Format.FLOAT16, sequences, steps, 32)
    expected = run_attention(REFERENCE, shape, Format.FLOAT16, sequences, [lengths], 32)
    assert_rows_close(np.concatenate(actual), np.concatenate(expected), 0.005)
