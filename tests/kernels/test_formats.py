"""Every quantised format on every CPU build. For GGUF, `Weight.widened` is the `gguf` package's decoder."""

from dataclasses import replace

import numpy as np
import pytest

from expertd_kernels import WHOLE, Activation, Encoding, Expert, ExpertShape, Format, InFile, Norm, Scaling
from expertd_kernels.cpu import CpuKernels, builds
from expertd_kernels.native import repacked_expert
from tests.support.encodings import ENCODINGS, name_of, random_weight
from tests.support.kernels import REFERENCE, ROUNDING, floats, run_experts, weight

each_encoding = pytest.mark.parametrize("encoding", ENCODINGS, ids=name_of)
Q4_K, Q6_K, Q5_0, Q8_0 = map(Encoding, (Format.Q4_K, Format.Q6_K, Format.Q5_0, Format.Q8_0))
NVFP4 = Encoding(Format.NVFP4, (1, 16), Format.FLOAT8)
FP8_BY_TENSOR = Encoding(Format.FLOAT8, (WHOLE, WHOLE), Format.FLOAT32)
FP8_BY_ROW = Encoding(Format.FLOAT8, (1, WHOLE), Format.BFLOAT16)


@pytest.fixture(scope="module", params=builds())
def kernels(request):
    return CpuKernels(2, build=request.param)


def widths(encoding):
    """Less than a superblock, whole ones, and a last one that overlaps."""
    if encoding.format is Format.FLOAT8:
        return 7, 256, 601
    return (256, 768) if encoding.format.traits.values == 256 else (32, 224, 512, 608, 2880)


@each_encoding
def test_rows_decode_exactly(kernels, encoding):
    rng = np.random.default_rng(0)
    for width in widths(encoding):
        w = random_weight(rng, 140, width, encoding)
        decoded = kernels.embed(kernels.matrix(w), np.arange(140), 1.0)
        np.testing.assert_array_equal(decoded, w.widened())


@each_encoding
def test_products_match_the_reference_and_have_the_same_bits_in_any_batch(kernels, encoding):
    rng = np.random.default_rng(0)
    for width in widths(encoding):
        x, w = floats(rng, 53, width), random_weight(rng, 75, width, encoding, bias=True)
        matrix = kernels.matrix(w)
        together = kernels.linear(x, matrix)
        rounded, exact = (k.linear(k.upload(x), k.matrix(w)).numpy() for k in (ROUNDING, REFERENCE))
        np.testing.assert_allclose(together, rounded, rtol=2e-5, atol=2e-5)
        assert np.linalg.norm(together - exact) < 0.007 * np.linalg.norm(exact)
        for count in (1, 2, 3, 4, 6, 12, 13):
            np.testing.assert_array_equal(kernels.linear(x[-count:], matrix), together[-count:])
        for threads in (1, 3):
            np.testing.assert_array_equal(
                CpuKernels(threads, build=kernels.build).linear(x, matrix), together
            )


@each_encoding
def test_repacking_changes_no_bit(kernels, encoding):
    rng = np.random.default_rng(0)
    for width in (*widths(encoding), *(288, 480) * (encoding.format.traits.values == 32)):
        x, w = floats(rng, 15, width), random_weight(rng, 19, width, encoding, bias=True)
        expected, packed = (
            kernels.linear(x, kernels.matrix(w)),
            kernels.repack(replace(w, values=w.values.copy())),
        )
        assert packed.repacked == (packed.values.tobytes() != w.values.tobytes())
        matrix = kernels.matrix(kernels.repack(packed))  # a second time does nothing
        np.testing.assert_array_equal(kernels.embed(matrix, np.arange(19), 1.0), w.widened())
        for count in (1, 2, 3, 4, 7, 9, 15):
            np.testing.assert_array_equal(kernels.linear(x[:count], matrix), expected[:count])


def test_an_expert_whose_gate_is_its_up_matrix_survives_repacking(kernels):
    rng, shape = np.random.default_rng(0), ExpertShape(1, 256, 256, 256, True, Activation.SILU)
    up, down = (random_weight(rng, 256, 256, Q4_K) for _ in range(2))
    expert, work = Expert(replace(up), up, down), (floats(rng, 1, 256), [[0], [0]])
    expected = run_experts(kernels, shape, [expert], *work)
    assert (run_experts(kernels, shape, [repacked_expert(kernels, expert)], *work) == expected).all()


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4_GGUF"])
def test_the_common_formats_are_repacked_and_then_refuse_other_readers(kernels, name):
    w = kernels.repack(random_weight(np.random.default_rng(0), 2, 256, Encoding(Format[name])))
    with pytest.raises(ValueError, match="only the CPU kernels"):
        w.widened()


@pytest.mark.parametrize("encoding", [NVFP4, Encoding(Format.MXFP4, (1, 16), Format.POWER)], ids=name_of)
@pytest.mark.parametrize("width", [16, 48, 272])
def test_4_bit_floats_need_only_whole_blocks_of_16(kernels, encoding, width):
    rng = np.random.default_rng(0)
    x, w = floats(rng, 5, width), random_weight(rng, 70, width, encoding)
    matrix, exact = kernels.matrix(w), x @ w.widened().T
    np.testing.assert_array_equal(kernels.embed(matrix, np.arange(70), 1.0), w.widened())
    assert np.linalg.norm(kernels.linear(x, matrix) - exact) < 0.007 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    "encoding",
    [
        *(
            Encoding(Format[name])
            for name in ["Q4_0", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4_GGUF"]
        ),
        Encoding(Format.UINT8, (1, 64), Format.BFLOAT16, zeros=True),
    ],
    ids=name_of,
)
@pytest.mark.parametrize("byte", [0x00, 0x77, 0x80, 0xFF])
def test_the_largest_levels_do_not_overflow(kernels, encoding, byte):
    w, format = random_weight(np.random.default_rng(0), 1, 256, encoding), encoding.format
    all_but_scales = {Format.Q6_K: slice(192), Format.UINT8: slice(None)}.get(format, slice(4, None))
    w.values.reshape(-1, format.traits.items)[:, all_but_scales] = byte
    x = np.float32([[1], [-1]]).repeat(256, 1)
    np.testing.assert_allclose(kernels.linear(x, kernels.matrix(w)), x @ w.widened().T, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_its_own_outputs_and_no_others(kernels, poison):
    rng = np.random.default_rng(0)
    x, w = floats(rng, 3, 288), kernels.matrix(random_weight(rng, 9, 288, Q8_0))
    clean = kernels.linear(x, w)
    x[1, 280] = poison
    spoiled = kernels.linear(x, w)
    assert not np.isfinite(spoiled[1]).any() and (spoiled[::2] == clean[::2]).all()


def test_stacked_matrices_may_differ_in_format(kernels):
    rng = np.random.default_rng(0)
    parts = [
        random_weight(rng, 70, 256, Q4_K, bias=True),
        weight(rng, 5, 256),
        random_weight(rng, 9, 256, NVFP4),
    ]
    x, norm, stacked = floats(rng, 3, 256), Norm(floats(rng, 256), 1e-5), kernels.matrix(*parts)
    apart = np.hstack([kernels.linear(x, kernels.matrix(part), norm) for part in parts])
    np.testing.assert_array_equal(kernels.linear(x, stacked, norm), apart)
    with pytest.raises(ValueError, match="only a projection"):
        kernels.embed(stacked, np.int32([0]), 1.0)
    with pytest.raises(ValueError, match="same columns"):
        kernels.matrix(parts[0], weight(rng, 5, 32))


@pytest.mark.parametrize(
    "encodings",
    [(Q4_K, Q4_K, Q6_K), (NVFP4, Q6_K, Q5_0), (FP8_BY_TENSOR, NVFP4, FP8_BY_ROW), (NVFP4,) * 3],
    ids=lambda three: " ".join(map(name_of, three)),
)
def test_an_expert_may_mix_formats_and_has_the_same_bits_in_a_file(kernels, encodings, tmp_path):
    rng, shape = np.random.default_rng(0), ExpertShape(2, 256, 512, 70, True, Activation.SILU)
    sizes = (512, 256), (512, 256), (70, 512)
    experts = [
        Expert(
            *(random_weight(rng, *size, one, bias=True) for size, one in zip(sizes, encodings, strict=True))
        )
        for _ in range(2)
    ]
    work = floats(rng, 9, 256), [rng.integers(0, 9, 61), [0] + [1] * 60]
    actual = run_experts(kernels, shape, experts, *work)
    # Where the two round a hidden value apart, that one value differs by a level.
    errors = np.abs(actual - run_experts(ROUNDING, shape, experts, *work)).max(1)
    assert np.median(errors) < 2e-5 and errors.max() < 0.01

    def written(values):
        file.write(b"\0" + values.tobytes())
        return InFile(file.fileno(), file.tell() - values.nbytes, values.shape)

    def stored(w):
        by_row = w.scaling and w.scaling.block[0] == 1
        scaling = w.scaling._replace(values=written(w.scaling.values)) if by_row else w.scaling
        return replace(w, values=written(w.values), scaling=scaling)

    with (tmp_path / "weights").open("w+b", buffering=0) as file:
        moved = [Expert(*map(stored, expert)) for expert in experts]
        np.testing.assert_array_equal(run_experts(kernels, shape, moved, *work), actual)


def test_a_table_may_hold_experts_of_several_formats(kernels):
    rng, shape = np.random.default_rng(0), ExpertShape(4, 256, 256, 256, True, Activation.SILU)
    experts = [Expert(*(random_weight(rng, 256, 256, one) for _ in range(3))) for one in (Q4_K, Q4_K, NVFP4)]
    experts.insert(2, Expert(*(weight(rng, 256, 256) for _ in range(3))))
    x, rows, ids = floats(rng, 9, 256), rng.integers(0, 9, 20), np.arange(20) % 4
    together = run_experts(kernels, shape, experts, x, [rows, ids])
    for id in range(4):
        alone = run_experts(kernels, shape, experts, x, [rows[ids == id], ids[ids == id]])
        np.testing.assert_array_equal(together[ids == id], alone)


def test_parts_that_do_not_fit_are_refused():
    rng, kernels = np.random.default_rng(0), CpuKernels()
    w, x = (
        random_weight(rng, 4, 256, Encoding(Format.UINT4, (1, 128), Format.FLOAT16, True)),
        floats(rng, 1, 256),
    )
    for wrong, message in [
        (replace(w, scaling=None), "scales are missing"),
        (replace(w, scaling=Scaling(w.scaling.values, (1, 64))), "wrong shape"),
        (replace(w, scaling=Scaling(w.scaling.values, (1, 16))), "multiple of 32"),
        (replace(w, scale_format=Format.FLOAT32), "item size"),
        (replace(w, zeros=w.zeros[:3]), "one zero point for each scale"),
        (replace(w, values=w.values[:, :120]), "whole blocks"),
        (replace(w, format=Format.FLOAT8, values=w.values.repeat(2, 1)), "has no zero points"),
        (replace(w, format=Format.Q4_0, scaling=None), "do not hold that many columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels.linear(x, kernels.matrix(wrong))
