"""int8 and int4: the stored rows, and each implementation's products with them."""

import numpy as np
import pytest

from expertd_kernels import Activation, Expert, ExpertShape, Format, Norm, Share, Weight, integers
from tests.support.kernels import REFERENCE, floats, implementations, is_triton, run_experts

FORMATS = [Format.INT8, Format.INT4]


@pytest.fixture(params=implementations())
def kernels(request):
    return implementations()[request.param]()


def stored(rng, rows, columns, format):
    values = integers.quantise(floats(rng, rows, columns) / np.float32(columns**0.5), format.bits)
    return Weight(values, format, floats(rng, rows), columns=columns)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("columns", [1, 37, 128, 512, 700])
@pytest.mark.parametrize(("bits", "most_error"), [(8, 0.006), (4, 0.09)])
def test_rows_keep_their_values_and_their_size(columns, bits, most_error):
    values = floats(np.random.default_rng(0), 200, columns) * np.float32(1e-6)
    values[3] = 0
    rows = integers.quantise(values, bits)
    back = integers.dequantise(rows, bits, columns)
    assert rows.shape == (200, integers.row_bytes(bits, columns))
    assert relative_error(back, values) < most_error and not back[3].any()
    assert integers.row_bytes(bits, 1024) * 8 / 1024 == bits + 0.5


def test_the_layout_is_the_documented_one():
    values = np.zeros((1, 128), np.float32)
    values[0, [4, 5, 68]] = -16, 6, 2
    (row,) = integers.quantise(values, 4)
    assert (row[4], row[5], row[6]) == (0x90, 0x8B, 0x88)
    assert row[64:].view(np.uint16).tolist()[1] == 0x4000  # 2


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("width", "inner", "pairs"),
    [(60, 37, 9), (700, 130, 3), pytest.param(1024, 512, 20, marks=pytest.mark.slow)],
)
def test_experts_match_the_reference(kernels, format, width, inner, pairs):
    rng, shape = np.random.default_rng(0), ExpertShape(2, width, inner, width, True, Activation.SILU)
    sizes = [(inner, width), (inner, width), (width, inner)]
    experts = [Expert(*(stored(rng, *size, format) for size in sizes)) for _ in range(2)]
    work = floats(rng, 9, width), [rng.integers(0, 9, pairs), rng.integers(0, 2, pairs)]
    error = relative_error(*(run_experts(one, shape, experts, *work) for one in (kernels, REFERENCE)))
    # The CPU rounds rows of x to 16 bits for int8 and to 8 for int4; a GPU rounds all to bfloat16.
    assert error < (1e-4 if not is_triton(kernels) and format is Format.INT8 else 0.01)


@pytest.mark.parametrize("width", [60, 1100])
def test_dense_weights_match_the_reference(kernels, width):
    rng = np.random.default_rng(0)
    w, x, gain, tokens = (
        stored(rng, 70, width, Format.INT8),
        floats(rng, 35, width),
        floats(rng, width),
        [69, 0],
    )
    products = (
        one.download(one.linear(one.upload(x), one.matrix(w), Norm(one.upload(gain), 1e-6)))
        for one in (kernels, REFERENCE)
    )
    assert relative_error(*products) < (1e-4 if not is_triton(kernels) else 0.01)
    rows = kernels.embed(kernels.matrix(w), kernels.upload(np.array(tokens, np.int32)), 2.0)
    assert (kernels.download(rows) == 2 * w.widened()[tokens]).all()


@pytest.mark.parametrize("build", sorted(implementations().keys() - {"triton"}))
@pytest.mark.parametrize("format", FORMATS)
def test_a_row_has_the_same_bits_in_any_batch_and_beside_a_nan(build, format):
    from expertd_kernels.cpu import CpuKernels

    rng, shape = np.random.default_rng(0), ExpertShape(1, 700, 130, 700, True, Activation.SILU)
    expert = Expert(*(stored(rng, *size, format) for size in [(130, 700), (130, 700), (700, 130)]))
    x = floats(rng, 23, 700)
    x[5, 600], x[6], x[7] = np.nan, 0, 1e3

    def run(threads, rows):
        kernels = CpuKernels(threads, build=build)
        table = kernels.expert_table(shape, format)
        table.put(0, expert)
        return kernels.experts(Share(rows, np.array([range(len(rows)), [0] * len(rows)], np.int32)), table)

    together = run(3, x)
    assert (
        np.isnan(together).all(1).tolist()
        == (~np.isfinite(together).all(1)).tolist()
        == [n == 5 for n in range(23)]
    )
    np.testing.assert_array_equal(together, np.concatenate([run(1, row[None]) for row in x]))


@pytest.mark.skipif("avx512_vnni" not in implementations(), reason="this processor has no VNNI")
@pytest.mark.parametrize("format", FORMATS)
def test_vnni_changes_no_bit(format):
    rng, shape = np.random.default_rng(0), ExpertShape(1, 700, 130, 700, True, Activation.SILU)
    expert = Expert(*(stored(rng, *size, format) for size in [(130, 700), (130, 700), (700, 130)]))
    work = floats(rng, 23, 700), [range(23), [0] * 23]
    builds = (implementations()[name]() for name in ("avx512", "avx512_vnni"))
    np.testing.assert_array_equal(*(run_experts(one, shape, [expert], *work) for one in builds))
