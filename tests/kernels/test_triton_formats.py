"""Every encoding in Triton's tiles. Interpreted, or on the GPU that EXPERTD_TEST_DEVICE names."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from expertd.planner.plan import WorkerLimits
from expertd.weights.experts import slot_bytes
from expertd_kernels import (
    PLAIN,
    WHOLE,
    Activation,
    Encoding,
    Expert,
    ExpertShape,
    Format,
    Norm,
    Scaling,
    Share,
    Weight,
    integers,
)
from expertd_kernels.triton.decoders import DECODERS
from tests.support import encodings, ggufs
from tests.support import kernels as support
from tests.support.encodings import name_of
from tests.support.engines import Parts
from tests.support.kernels import REFERENCE, floats

ROUNDING = torch.finfo(torch.bfloat16).eps
ENCODINGS = [
    *encodings.ENCODINGS,
    Encoding(Format.INT8),
    Encoding(Format.INT4),
    Encoding(Format.UINT4, (1, 96), Format.FLOAT32, zeros=True),  # groups that straddle tiles
    Encoding(Format.UINT4, (1, WHOLE), Format.FLOAT16, zeros=True),
    Encoding(Format.FLOAT8, (3, 256), Format.FLOAT32),
]
Q4_K, Q6_K, Q8_0 = map(Encoding, (Format.Q4_K, Format.Q6_K, Format.Q8_0))
FLOAT32, FLOAT16, BFLOAT16 = map(Encoding, PLAIN)
NVFP4 = Encoding(Format.NVFP4, (1, 16), Format.FLOAT8)
AWQ = Encoding(Format.UINT4, (1, 128), Format.FLOAT16, zeros=True)
FLOAT8 = Encoding(Format.FLOAT8, (8, 16), Format.BFLOAT16)


@pytest.fixture(scope="module")
def kernels():
    return support.triton_kernels()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def random_weight(rng, rows, columns, encoding, bias=True):
    format = encoding.format
    if not (format.bits or format in PLAIN):
        return encodings.random_weight(rng, rows, columns, encoding, bias)
    values = floats(rng, rows, columns) / np.float32(columns**0.5)
    biases = floats(rng, rows) if bias else None
    if format.bits:
        return Weight(integers.quantise(values, format.bits), format, biases, columns=columns)
    return Weight(format.narrow(values), format, biases)


def whole_blocks(columns, encoding):
    return columns + -columns % encoding.format.traits.values


def decoded(kernels, weight, tokens):
    return kernels.download(kernels.embed(kernels.matrix(weight), kernels.upload(np.int32(tokens)), 1.0))


def random_experts(rng, shape, formats):
    inner, width = shape.intermediate_size, shape.hidden_size
    sizes = (inner, width), (inner, width), (shape.output_size, inner)
    experts = [
        Expert(*(random_weight(rng, *size, one) for size, one in zip(sizes, formats, strict=True)))
        for _ in range(shape.experts)
    ]
    return experts if shape.gated else [expert._replace(gate=None) for expert in experts]


def run_experts(kernels, shape, formats, experts, x, pairs):
    table = kernels.expert_table(shape, formats)
    for index, expert in enumerate(experts):
        table.put(index, expert)
    return kernels.download(kernels.experts(Share(kernels.upload(x), np.int32(pairs)), table))


def check_experts(kernels, rng, formats, ids, gated=True, rounding=ROUNDING):
    width = max(whole_blocks(150, one) for one in formats[:2])
    shape = ExpertShape(max(ids) + 1, width, whole_blocks(50, formats[2]), 37, gated, Activation.SILU)
    work = random_experts(rng, shape, formats), floats(rng, 9, width), [rng.integers(0, 9, len(ids)), ids]
    actual, expected = (run_experts(one, shape, formats, *work) for one in (kernels, REFERENCE))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 + 2 * rounding * np.abs(expected).max())


def check_linear(kernels, rng, weights, tokens, normed=True):
    rows, width = sum(weight.shape[0] for weight in weights), weights[0].shape[1]
    x, gain, hidden = floats(rng, tokens, width), floats(rng, width), floats(rng, tokens, rows)

    def run(k):
        if normed:
            return k.linear(k.upload(x), k.matrix(*weights), Norm(k.upload(gain), 1e-5), 0.5)
        total = k.upload(hidden.copy())
        k.linear_add(total, k.upload(x), k.matrix(*weights), 0.3)
        return total

    tolerance = 2e-5 + 4 * ROUNDING
    np.testing.assert_allclose(kernels.download(run(kernels)), run(REFERENCE), rtol=tolerance, atol=tolerance)


def test_every_format_has_a_decoder_and_is_tested():
    tested = {format for encoding in ENCODINGS for format in (encoding.format, encoding.scales) if format}
    assert set(DECODERS) == set(Format) == tested


@pytest.mark.parametrize("encoding", ENCODINGS, ids=name_of)
def test_rows_decode_exactly(kernels, rng, encoding):
    weight = random_weight(rng, 131, whole_blocks(530, encoding), encoding)
    tokens = [130, 0, 127, 128, 7, 8, 0]
    np.testing.assert_array_equal(decoded(kernels, weight, tokens), weight.widened()[tokens])


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_the_extreme_exponents_decode_exactly(kernels, rng):
    exponents = np.uint8([[0], [1], [2], [127], [253], [254], [255]])
    nibbles = rng.integers(0, 256, (len(exponents), 16), np.uint8)
    for weight in (
        Weight(np.hstack([exponents, nibbles]), Format.MXFP4_GGUF),
        Weight(nibbles, Format.MXFP4, scaling=Scaling(exponents, (1, 32))),
    ):
        np.testing.assert_array_equal(decoded(kernels, weight, range(len(exponents))), weight.widened())


@pytest.mark.parametrize("encoding", ENCODINGS, ids=name_of)
def test_dense_products_match_the_reference(kernels, rng, encoding):
    check_linear(kernels, rng, [random_weight(rng, 19, whole_blocks(150, encoding), encoding)], 3)


@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_each_dense_tile_adds_its_product(kernels, rng, tokens):
    check_linear(kernels, rng, [random_weight(rng, 70, 160, Q8_0, bias=False)], tokens, normed=False)


@pytest.mark.parametrize("formats", [(Q4_K, Q6_K), (FLOAT8, FLOAT32, AWQ), (FLOAT16, BFLOAT16)])
def test_stacked_matrices_may_differ_in_format(kernels, rng, formats):
    weights = [random_weight(rng, 5 + 8 * n, 256, one, bias=n == 1) for n, one in enumerate(formats)]
    check_linear(kernels, rng, weights, 3)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ENCODINGS, ids=name_of)
def test_experts_match_the_reference(kernels, rng, encoding):
    check_experts(kernels, rng, [encoding] * 3, [0, -1, 0])


@pytest.mark.parametrize(
    ("formats", "ids", "gated"),
    [
        ((Q4_K, Encoding(Format.IQ2_XS), Q8_0), [1, -1, 0, 1], True),
        ((AWQ, NVFP4, FLOAT8), [0] * 70, True),
        ((FLOAT16, Q8_0, FLOAT32), [0, 0], True),
        ((Q8_0, Encoding(Format.MXFP4_GGUF), Q6_K), [0, 0], False),
    ],
)
def test_an_experts_matrices_may_differ_in_format(kernels, rng, formats, ids, gated):
    check_experts(kernels, rng, formats, ids, gated)


def test_an_expert_of_several_plain_formats_is_not_rounded(kernels, rng):
    check_experts(kernels, rng, (BFLOAT16, FLOAT32, FLOAT16), [0, 0], rounding=0)


def on_device(kernels, weight, offset):
    """As in a worker's slot: views of bytes, which have a type only if they are plain."""

    def part(values, format=None):
        if values is None:
            return None
        data = np.concatenate([np.zeros(offset, np.uint8), values.reshape(-1).view(np.uint8)])
        dtype = getattr(torch, format) if format in PLAIN else torch.uint8
        return kernels.upload(data)[offset:].view(dtype).view(values.shape)

    scaling = weight.scaling
    return replace(
        weight,
        values=part(weight.values),
        bias=part(weight.bias, Format.FLOAT32),
        scaling=scaling._replace(values=part(scaling.values, weight.scale_format)),
        zeros=part(weight.zeros),
        global_scale=part(weight.global_scale, Format.FLOAT32),
    )


@pytest.mark.parametrize("offset", [64, 4], ids=["aligned", "unaligned"])
def test_parts_may_be_device_tensors(kernels, rng, offset):
    shape, formats = ExpertShape(1, 128, 32, 20, True, Activation.SILU), (AWQ, NVFP4, FLOAT8)
    (expert,), work = random_experts(rng, shape, formats), (floats(rng, 2, 128), [[0, 1], [0, 0]])
    moved = Expert(*(on_device(kernels, weight, offset) for weight in expert))
    np.testing.assert_array_equal(
        *(run_experts(kernels, shape, formats, [e], *work) for e in (moved, expert))
    )
    for weight in moved:
        held = kernels.matrix(weight).single.parts[0].addresses()
        given = weight.values, weight.bias, weight.scaling.values, weight.zeros, weight.global_scale
        assert all(address % 16 == 0 for address in held)
        assert all((part.data_ptr() in held) == (offset == 64) for part in given if part is not None)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_float8_scales_of_no_stated_format_are_taken_as_numbers(kernels, rng, dtype):
    scales = np.float32([[0.5, 2], [3, 0.25]])
    weight = Weight(rng.integers(0, 0x7F, (4, 32), np.uint8), Format.FLOAT8, scaling=Scaling(scales, (2, 16)))
    given = replace(weight, scaling=Scaling(torch.tensor(scales).to(dtype), (2, 16)))
    np.testing.assert_array_equal(decoded(kernels, given, range(4)), weight.widened())


def test_what_a_kernel_would_misread_is_refused(kernels, rng):
    awq, q8_0 = random_weight(rng, 32, 256, AWQ), random_weight(rng, 32, 32, Q8_0)
    for weights, message in [
        ([replace(awq, scaling=awq.scaling._replace(block=(1, 32)))], r"32 by 256 weights need \(32, 8\)"),
        ([replace(awq, zeros=awq.zeros[:3])], "one zero point for each scale"),
        ([replace(q8_0, bias=q8_0.bias[:3])], "one value for each row"),
        ([replace(awq, scaling=None)], "scales are missing"),
        ([replace(q8_0, values=np.zeros((32, 40), np.uint8))], "rows of 40 items"),
        ([awq, q8_0], "same number of columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels.matrix(*weights)
    table = kernels.expert_table(ExpertShape(1, 32, 32, 32, True, Activation.SILU), [Q8_0, Q8_0, NVFP4])
    with pytest.raises(ValueError, match=r"has .*q8_0.* where its layer has .*nvfp4"):
        table.put(0, Expert(q8_0, q8_0, q8_0))
    with pytest.raises(ValueError, match="single plain matrix"):
        kernels.gate(kernels.zeros(1, 32), kernels.matrix(q8_0), None, 1)
    with pytest.raises(ValueError, match="single matrix"):
        kernels.embed(kernels.matrix(q8_0, q8_0), kernels.upload(np.int32([0])), 1.0)


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "pinned"), [(1, 6), (4, 3)])
def test_a_gguf_model_of_several_types_and_sizes_runs_offloaded(kernels, tmp_path, slots, pinned):
    formats = dict.fromkeys(["attn_q", "attn_k", "gate_exps"], Format.Q4_K)
    formats |= dict.fromkeys(["token_embd", "attn_v", "blk.1.ffn_down_exps"], Format.Q6_K)
    formats |= {"attn_output": Format.Q8_0, "up_exps": Format.IQ3_S, "down_exps": Format.Q4_K}
    path = ggufs.write(tmp_path / "mixed.gguf", *ggufs.granite(formats))
    reference = Parts(path, REFERENCE)
    size = slot_bytes(reference.layers)
    parts = Parts(path, kernels, limits=WorkerLimits(slots * size, pinned * size, 0))
    parts.workers[0].mover.cold_rows = 0
    actual, expected = (one.logits([40, 41, 42]) for one in (parts, reference))
    np.testing.assert_allclose(actual, expected, rtol=4 * ROUNDING, atol=4 * ROUNDING)
    assert parts.workers[0].stats().misses > 0 and parts.workers[0].stats().pinned_bytes > 0
