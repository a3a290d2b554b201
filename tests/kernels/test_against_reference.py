"""Every implementation gives what the PyTorch reference gives."""

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from expertd_kernels import (
    PLAIN,
    Activation,
    Clamp,
    Expert,
    ExpertShape,
    Format,
    KVShape,
    Norm,
    Owners,
    Sampling,
    Scaling,
    Scoring,
    Share,
    Weight,
)
from tests.support import quantised
from tests.support.kernels import (
    DTYPES,
    REFERENCE,
    ROUNDING,
    experts,
    floats,
    for_all,
    implementations,
    is_triton,
    run_attention,
    run_experts,
    table_of,
    weight,
)

rngs = st.integers(0, 2**32).map(np.random.default_rng)
widths = st.integers(1, 150)
dtypes = st.sampled_from(DTYPES)


@pytest.fixture(scope="module", params=implementations())
def kernels(request):
    return implementations()[request.param]()


def rounding(kernels, dtype):
    """The Triton kernels round a product's inputs to the weights' format. The CPU's do not."""
    return torch.finfo(dtype).eps if is_triton(kernels) else 0


def assert_close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def both(kernels, run):
    return [k.download(run(k)) for k in (kernels, REFERENCE)]


@for_all(rngs, st.integers(0, 130), widths, widths, dtypes, st.booleans(), st.booleans())
def test_linear(kernels, rng, tokens, width, outputs, dtype, bias, normed):
    x, w, gain = floats(rng, tokens, width), weight(rng, outputs, width, dtype, bias), floats(rng, width)
    hidden = floats(rng, tokens, outputs)

    def run(k):
        total = k.upload(hidden.copy())
        k.linear_add(total, k.upload(x), k.matrix(w), 0.3)
        k.add(
            total,
            k.linear(k.upload(x), k.matrix(w), Norm(k.upload(gain), 1e-5) if normed else None, 0.5),
            2.0,
        )
        return total

    assert_close(*both(kernels, run), 2e-5 + 4 * rounding(kernels, dtype))


@for_all(rngs, widths, dtypes)
def test_embed(kernels, rng, width, dtype):
    table, tokens = weight(rng, 11, width, dtype), rng.integers(0, 11, 7, np.int32)
    np.testing.assert_array_equal(*both(kernels, lambda k: k.embed(k.matrix(table), k.upload(tokens), 12.0)))


@pytest.mark.parametrize("activation", Activation)
@for_all(
    rngs, widths, widths, widths, st.booleans(), st.booleans(), dtypes, st.integers(0, 70), st.integers(1, 5)
)
def test_experts(kernels, activation, rng, width, inner, out_width, gated, bias, dtype, pairs, count):
    shape = ExpertShape(count, width, inner, out_width, gated, activation)
    work = (
        experts(rng, shape, dtype, bias),
        floats(rng, 9, width),
        rng.integers([[0], [-1]], [[9], [count]], (2, pairs)),
    )
    expected = run_experts(REFERENCE, shape, *work)
    # Two roundings, of values that squaring and gating make large.
    tolerance = 1e-4 + 2 * rounding(kernels, dtype) * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(run_experts(kernels, shape, *work), expected, rtol=1e-4, atol=tolerance)


@for_all(rngs, st.integers(0, 40), widths, st.integers(1, 70), dtypes, st.data())
def test_gate(kernels, rng, tokens, width, count, dtype, data):
    top_k = data.draw(st.integers(1, min(count, 9)))
    hidden, w, gain = floats(rng, tokens, width), weight(rng, count, width, dtype), floats(rng, width)
    (x, ids, weights), expected = (
        [
            k.download(part)
            for part in k.gate(k.upload(hidden), k.matrix(w), Norm(k.upload(gain), 1e-5), top_k)
        ]
        for k in (kernels, REFERENCE)
    )
    assert_close(x, expected[0])
    np.testing.assert_array_equal(ids, expected[1])
    assert_close(weights, expected[2])


@for_all(rngs, st.booleans(), st.booleans(), st.integers(1, 5), st.integers(2, 7), st.data())
def test_each_way_of_scoring(kernels, rng, sigmoid, normalize, groups, size, data):
    top_groups = data.draw(st.integers(1, groups)) if sigmoid else groups
    top_k, bias = data.draw(st.integers(1, min(size * top_groups, 6))), floats(rng, groups * size) / 4
    hidden, w = floats(rng, 5, 20), weight(rng, groups * size, 20)

    def run(k):
        how = Scoring(sigmoid, normalize, 2.5, groups, top_groups, k.upload(bias) if sigmoid else None)
        return [k.download(part) for part in k.gate(k.upload(hidden), k.matrix(w), None, top_k, how)[1:]]

    (ids, weights), expected = run(kernels), run(REFERENCE)
    np.testing.assert_array_equal(ids, expected[0])
    assert_close(weights, expected[1])


def test_a_fine_selection_bias_moves_only_the_choice_and_the_scale_applies_once(kernels):
    w, bias = Weight.of(torch.zeros(3, 1, dtype=torch.bfloat16)), np.float32([7.000, 7.004, 7.008])
    how = Scoring(sigmoid=True, normalize=False, scale=2.5, bias=kernels.upload(bias))
    _, ids, weights = kernels.gate(
        kernels.upload(np.ones((1, 1), np.float32)), kernels.matrix(w), None, 2, how
    )
    assert (ids.tolist(), weights.tolist()) == ([[2, 1]], [[1.25, 1.25]])


@for_all(rngs, st.integers(0, 9), st.integers(1, 5), widths, widths, dtypes)
def test_heads_are_normalised_and_multiplied_each_on_its_own(
    kernels, rng, tokens, heads, width, outputs, dtype
):
    x, gain, w = (
        floats(rng, tokens, heads * width),
        floats(rng, width),
        weight(rng, heads * outputs, width, dtype),
    )
    assert_close(*both(kernels, lambda k: k.normalize(k.upload(x), Norm(k.upload(gain), 1e-6))))
    products = both(kernels, lambda k: k.linear_heads(k.upload(x).reshape(tokens, heads, width), k.matrix(w)))
    assert_close(*products, 2e-5 + 4 * rounding(kernels, dtype))


@pytest.mark.parametrize(
    ("format", "width", "inner", "block"),
    [
        (Format.FLOAT8, 70, 41, (8, 16)),
        (Format.FLOAT8, 256, 200, (128, 128)),
        (Format.MXFP4, 96, 160, (1, 32)),
    ],
)
@pytest.mark.parametrize("pairs", [3, 40])
def test_quantised_and_clamped_experts_match_transformers_dequantisation(
    kernels, format, width, inner, block, pairs
):
    rng, generator = np.random.default_rng(0), torch.manual_seed(0)

    def matrix(rows, columns):
        if format is Format.FLOAT8:
            values, scales, decoded = quantised.float8(generator, rows, columns, block)
        else:
            (values,), (scales,), (decoded,) = quantised.mxfp4(generator, 1, rows, columns)
            values, decoded = values.flatten(1), decoded.T
        bias = floats(rng, rows)
        stored = Weight(values.view(torch.uint8).numpy(), format, bias, Scaling(scales.numpy(), block))
        assert (stored.widened() == decoded.numpy()).all()
        return stored, Weight.of(decoded, torch.tensor(bias))

    stored, decoded = map(
        Expert._make, zip(matrix(inner, width), matrix(inner, width), matrix(width, inner), strict=True)
    )
    shape = ExpertShape(1, width, inner, width, True, Activation.SILU, Clamp(1.5, 1.702), block)
    work = floats(rng, 9, width), [rng.integers(0, 9, pairs), [0] * pairs]
    expected = run_experts(REFERENCE, shape, [decoded], *work)
    if format is Format.MXFP4 and not is_triton(kernels):
        expected = run_experts(ROUNDING, shape, [stored], *work)
    tolerance = 1e-4 + 2 * rounding(kernels, torch.bfloat16) * np.abs(expected).max()
    np.testing.assert_allclose(
        run_experts(kernels, shape, [stored], *work), expected, rtol=1e-4, atol=tolerance
    )


@pytest.mark.parametrize("how", [Scoring(), Scoring(True, False, 2.5, 4, 2)], ids=["softmax", "groups"])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_keeps_its_ids_sound_and_spoils_no_other(kernels, poison, how):
    rng = np.random.default_rng(0)
    hidden, w, norm = (
        floats(rng, 3, 20),
        kernels.matrix(weight(rng, 8, 20)),
        Norm(kernels.upload(floats(rng, 20)), 1e-5),
    )
    _, clean_ids, clean_weights = map(kernels.download, kernels.gate(kernels.upload(hidden), w, norm, 4, how))
    hidden[1, 5] = poison
    _, ids, weights = map(kernels.download, kernels.gate(kernels.upload(hidden), w, norm, 4, how))
    assert len(set(ids[1]) & set(range(8))) == 4
    assert np.isnan(weights[1]).all()
    assert (ids[::2] == clean_ids[::2]).all() and (weights[::2] == clean_weights[::2]).all()


def test_tied_experts_go_to_the_lowest_id(kernels):
    w = kernels.matrix(Weight.of(torch.tensor([[0.0], [1], [2], [1], [2], [1]])))
    ones = kernels.upload(np.ones((1, 1), np.float32))
    assert kernels.gate(ones, w, Norm(ones[0], 0.0), 3)[1].tolist() == [[2, 4, 1]]


@for_all(rngs, st.integers(0, 20), st.integers(1, 4), st.integers(1, 5), widths)
def test_split_and_combine_apply_each_tokens_experts(kernels, rng, tokens, top_k, workers, width):
    shape = ExpertShape(6, width, 9, 13, True, Activation.SILU)
    weights, x, scores = experts(rng, shape), floats(rng, tokens, width), floats(rng, tokens, top_k)
    ids, owners = rng.integers(-1, 6, (tokens, top_k), np.int32), rng.integers(0, workers, 6, np.int32)
    replicated = rng.random() < 0.5
    chosen = rng.integers(0, workers, ids.shape, np.int32) if replicated else owners[ids]

    def run(k):
        shares, slots = k.split(
            k.upload(x), k.upload(ids), Owners(owners, (lambda _: chosen) if replicated else None), workers
        )
        for worker, share in enumerate(shares if workers > 1 else []):
            assert share.pairs[1].tolist() == ids[(ids >= 0) & (chosen == worker)].tolist()
            assert len(share.x) == ((ids >= 0) & (chosen == worker)).any(1).sum()  # a row travels once
        table = table_of(k, shape, weights)
        return k.combine([k.experts(share, table) for share in shares], slots, k.upload(scores), 13)

    each = run_experts(REFERENCE, shape, weights, x, [np.arange(tokens).repeat(top_k), ids.ravel()])
    for actual in both(kernels, run):
        assert_close(actual, (each.reshape(tokens, top_k, 13) * scores[..., None]).sum(1), 1e-4)


@for_all(
    rngs,
    st.builds(
        KVShape, st.integers(1, 3), st.sampled_from([2, 10, 16, 64, 72]), st.none() | st.integers(1, 40)
    ),
    st.integers(1, 5),
    st.sampled_from(PLAIN),
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 3), st.integers(1, 5)), min_size=1, max_size=3),
    st.booleans(),
)
def test_attention(kernels, rng, shape, group, format, counts, partial):
    sequences = [floats(rng, sum(c), (group + 2) * shape.kv_heads * shape.head_dim) for c in counts]
    steps = [step for step in zip(*counts, strict=True) if any(step)]
    half = max(shape.head_dim // (4 if partial else 2), 1)
    sinks = 3 * floats(rng, group * shape.kv_heads) if rng.random() < 0.5 else None
    actual, expected = (
        run_attention(k, shape, format, sequences, steps, half, sinks) for k in (kernels, REFERENCE)
    )
    # A key that falls between two float16 values may round either way, and Triton rounds queries too.
    halves = 1e-3 + 2 * rounding(kernels, torch.float16)
    assert_close(
        np.concatenate(actual), np.concatenate(expected), 2e-5 if format is Format.FLOAT32 else halves
    )


@for_all(
    rngs,
    st.integers(1, 400),
    st.lists(
        st.builds(
            Sampling,
            st.sampled_from([0, 1e-300, 0.1, 1, 2]),
            st.sampled_from([0, 1, 5, 1000]),
            st.sampled_from([0, 0.31, 0.93, 1]),
            st.integers(0, 1008).map(lambda n: n / 1009),
            st.sampled_from([0, 0.02, 0.4, 1]),
        ),
        min_size=1,
        max_size=5,
    ),
)
def test_sampling_and_scores(kernels, rng, vocab, rows):
    logits = (floats(rng, len(rows), vocab) * 3).round(1)  # with ties
    tokens = kernels.sample(kernels.upload(logits), rows)
    assert tokens == REFERENCE.sample(torch.tensor(logits), rows)
    for actual, expected in zip(
        *(k.score(k.upload(logits), tokens, 4) for k in (kernels, REFERENCE)), strict=True
    ):
        assert_close(actual, expected)


def test_even_draws_give_the_filtered_distribution(kernels):
    logits = kernels.upload(np.log(np.tile(np.float32([0.1, 0.4, 0.05, 0.3, 0.15]), (170, 1))))
    tokens = kernels.sample(logits, [Sampling(1.0, 4, 0.8, (n + 0.5) / 170) for n in range(170)])
    assert np.bincount(tokens).tolist() == [0, 80, 0, 60, 30]


def test_min_p_comes_after_temperature_and_before_top_p(kernels):
    logits = kernels.upload(2 * np.log(np.tile(np.float32([0.1, 0.4, 0.05, 0.3, 0.15]), (170, 1))))
    for top_p, expected in [(1.0, [0, 80, 0, 60, 30]), (0.8, [0, 97, 0, 73])]:
        tokens = kernels.sample(logits, [Sampling(2.0, 0, top_p, (n + 0.5) / 170, 0.3) for n in range(170)])
        assert np.bincount(tokens).tolist() == expected


def test_logits_that_are_not_finite_give_no_token(kernels):
    logits = kernels.upload(np.float32([[0, np.nan], [np.inf, 0], [-np.inf, -np.inf], [-np.inf, 0]]))
    for temperature in (0, 1):
        assert kernels.sample(logits, [Sampling(temperature, 0, 1.0, 0.0)] * 4) == [-1, -1, -1, 1]


VIEWS = {
    "every other column": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "transposed": lambda x: x.T.contiguous().T,
    "half of a split": lambda x: torch.cat([-x, x], 1).chunk(2, 1)[1],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_strides_input_types_and_autocast_change_nothing(kernels, view, dtype):
    rng, shape = np.random.default_rng(0), ExpertShape(2, 60, 37, 60, True, Activation.SILU)
    x, w = (
        torch.tensor(floats(rng, 5, 60), device=kernels.device).to(dtype),
        torch.tensor(floats(rng, 7, 60)).half(),
    )
    table, pairs = (
        table_of(kernels, shape, experts(rng, shape, torch.float16)),
        np.int32([[0, 4, 2], [1, 0, 1]]),
    )

    def run(x, w):
        outputs = kernels.linear(x, kernels.matrix(Weight.of(w))), kernels.experts(Share(x, pairs), table)
        return [kernels.download(output) for output in outputs]

    views = view(x), view(w)
    with torch.autocast(x.device.type, torch.bfloat16):
        actual = run(*views)
    for strided, packed in zip(actual, run(x.float(), w), strict=True):
        assert strided.dtype == np.float32
        np.testing.assert_array_equal(strided, packed)
