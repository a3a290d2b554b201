"""The recurrences, latent and sparse attention, and bounded gates: against the reference, in any chunks."""

import numpy as np
import pytest
from hypothesis import strategies as st

from expertd_kernels import (
    Activation,
    Clamp,
    Convolution,
    ExpertShape,
    Format,
    KVShape,
    Scan,
    ScanShape,
    SlotBatch,
    Softcap,
    SwigluClamp,
)
from tests.support.kernels import (
    REFERENCE,
    experts,
    floats,
    for_all,
    implementations,
    is_triton,
    run_attention,
    run_experts,
    run_recurrence,
)

rngs = st.integers(0, 2**32).map(np.random.default_rng)
LENGTHS = 37, 3
CHUNKED, WHOLE = [(1, 2), (34, 0), (2, 1)], [LENGTHS]


@pytest.fixture(scope="module", params=implementations())
def kernels(request):
    return implementations()[request.param]()


def check(kernels, run, tolerance=2e-5):
    """`run` takes kernels and steps."""
    chunked = run(kernels, CHUNKED)
    for actual, expected in zip(chunked, run(REFERENCE, WHOLE), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    if not is_triton(kernels):
        for other in (WHOLE, [(1, 1)] * 3 + [(1, 0)] * 34):
            assert all(map(np.array_equal, chunked, run(kernels, other)))


@for_all(rngs, st.integers(1, 70), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_convolution(kernels, rng, channels, taps, dilation, biased):
    weight, bias = floats(rng, taps, channels), floats(rng, channels)
    sequences = [floats(rng, length, channels) for length in LENGTHS]

    def run(k, steps):
        convolution = Convolution(k.upload(weight), k.upload(bias) if biased else None, dilation)
        size = (taps - 1) * dilation * channels
        return run_recurrence(k, lambda x, *rest: k.convolve(x, convolution, *rest), size, sequences, steps)

    check(kernels, run)


@pytest.mark.parametrize(
    "shape",
    [
        ScanShape(4, 2, 13, 37, delta=True),
        ScanShape(4, 2, 32, 5, delta=True, tiled=True),
        ScanShape(1, 1, 128, 128, delta=True),
        ScanShape(4, 2, 19, 33, delta=False),
    ],
    ids=str,
)
def test_scan(kernels, shape):
    rng, channels = np.random.default_rng(0), shape.channels
    vectors = -np.exp(2 * floats(rng, shape.heads)), floats(rng, shape.heads), floats(rng, shape.heads)
    sequences = [floats(rng, length, channels + shape.heads * (1 + shape.delta)) for length in LENGTHS]
    sequences[0][5:7, -1] = 60, -60  # beyond the range of softplus's formula

    def run(k, steps):
        scan = Scan(shape, *map(k.upload, vectors[: 2 if shape.delta else 3]))

        def step(x, state, slots):
            return k.scan(x[:, :channels], x[:, channels:], scan, state, slots)

        return run_recurrence(k, step, shape.slot_size, sequences, steps)

    check(kernels, run, 2e-5 if shape.delta else 1e-4)  # Mamba's outputs reach the hundreds here


@pytest.mark.parametrize(
    ("heads", "rotated", "latent_dim", "format"),
    [(3, 6, 19, Format.FLOAT32), (37, 16, 32, Format.FLOAT32), (5, 64, 512, Format.BFLOAT16)],
)
def test_latent_attention(kernels, heads, rotated, latent_dim, format):
    rng, shape = np.random.default_rng(0), KVShape(1, rotated + latent_dim, latent_dim=latent_dim)
    sequences = [floats(rng, length, (heads + 1) * shape.head_dim) for length in LENGTHS]
    tolerance = 2e-5 if format is Format.FLOAT32 else 4e-3
    check(
        kernels, lambda k, steps: run_attention(k, shape, format, sequences, steps, rotated // 2), tolerance
    )


@pytest.mark.parametrize(("group_tokens", "count"), [(4, 3), (1, 5), (16, 1)])
def test_sparse_attention(kernels, group_tokens, count):
    """Indexer heads of one dimension make many scores zero, so ties are decided too."""
    rng, shape = np.random.default_rng(0), KVShape(1, 24)
    sequences = [floats(rng, length, 4 * 24) for length in LENGTHS]

    def run(k, steps, size):
        indexer = size and (size, group_tokens, count)
        return run_attention(k, shape, Format.FLOAT32, sequences, steps, 4, indexer=indexer)

    check(kernels, lambda k, steps: run(k, steps, 1 if group_tokens == 1 else 21))
    assert np.abs(run(REFERENCE, WHOLE, 21)[0] - run(REFERENCE, WHOLE, None)[0]).max() > 0.1


@pytest.mark.parametrize("activation", Activation)
def test_activation(kernels, activation):
    rng = np.random.default_rng(0)
    x, times = floats(rng, 7, 61) * np.float32(np.logspace(-4, 2, 7))[:, None], floats(rng, 7, 61)
    for factor in (None, times):
        actual, expected = (
            k.download(k.activate(k.upload(x), activation, None if factor is None else k.upload(factor)))
            for k in (kernels, REFERENCE)
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-9 if activation == "tanh" else 2e-6)


@pytest.mark.parametrize("clamp", [Clamp(0.7, 1.702), SwigluClamp(0.7), Softcap(0.7, 1.3)], ids=str)
def test_bounded_gates(kernels, clamp):
    rng, shape = np.random.default_rng(0), ExpertShape(1, 33, 50, 20, True, Activation.SILU, clamp)
    work = experts(rng, shape), floats(rng, 3, 33), [[0, 1, 2], [0, 0, 0]]
    np.testing.assert_allclose(
        run_experts(kernels, shape, *work), run_experts(REFERENCE, shape, *work), atol=1e-5
    )


@pytest.mark.parametrize(
    ("starts", "sources", "targets", "message"),
    [
        ([0, 2], [0], [-1, 0], "both a source and a target"),
        ([0, 2], [2], [-1, 0], "source 2 is outside"),
        ([0, 2], [0], [-1, 2], "target 2 is outside"),
        ([0, 2], [0], [1], "one target for each row"),
        ([0, 1], [0], [-1, 1], "starts must run"),
    ],
)
def test_slots_that_would_be_misread_are_refused(kernels, starts, sources, targets, message):
    if is_triton(kernels):
        pytest.skip("a GPU's indices stay on the device")
    x, slots = np.ones((2, 3), np.float32), SlotBatch(*map(np.int32, (starts, sources, targets)))
    with pytest.raises(ValueError, match=message):
        kernels.convolve(x, Convolution(x), kernels.state(2, 3), slots)
