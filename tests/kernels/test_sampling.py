"""The threshold search against the reference's sort. Interpreted, or on the GPU that the tests are given."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from expertd_kernels import Sampling
from expertd_kernels.on_device import sampling_settings
from expertd_kernels.triton import device
from tests.support.kernels import REFERENCE, floats, triton_kernels

ROUNDING = 2e-6  # of float32 sums and exponentials, as a share of a row's mass


@pytest.fixture(scope="module")
def kernels():
    return triton_kernels()


def assert_same_tokens(kernels, logits, rows):
    logits = np.broadcast_to(np.float32(logits), (len(rows), np.shape(logits)[-1]))
    assert kernels.sample(kernels.upload(logits), rows) == REFERENCE.sample(torch.tensor(logits), rows)


def assert_within_rounding(logits, how, token):
    """The reference gives the token for a draw, and a top_p, within rounding of those that were asked for."""
    row, nudges = torch.tensor(logits[None]), (0, -ROUNDING, ROUNDING)
    for top_p in [how.top_p + nudge for nudge in nudges] if how.top_p < 1 else [1]:
        near = (how._replace(top_p=top_p, draw=how.draw + nudge) for nudge in nudges[1:])
        first, last = (REFERENCE.sample(row, [one])[0] for one in near)
        if token in (first, last) or (first < token < last and logits[token] > -np.inf):
            return
    pytest.fail(f"{how} gave {token}, not {REFERENCE.sample(row, [how])[0]}")


def test_every_mix_of_filters_on_tied_logits(kernels):
    rng = np.random.default_rng(0)
    mixes = itertools.product([0, 0.7, 3], [0, 1, 7], [0, 0.62, 1], [0, 0.11])
    rows = [Sampling(temperature, k, p, rng.random(), min_p) for temperature, k, p, min_p in mixes]
    assert_same_tokens(kernels, (2 * floats(rng, len(rows), 100)).round(), rows)


def test_ties_at_a_threshold_go_to_the_lowest_ids(kernels):
    logits = np.float32([0.0, -0.0, 1, 0, -0.0, -1, 0, 0])
    rows = [Sampling(1.0, k, p, (n + 0.5) / 8) for k, p in [(3, 1), (5, 0.8), (5, 0.99)] for n in range(8)]
    tokens = np.reshape(kernels.sample(kernels.upload(np.tile(logits, (24, 1))), rows), (3, 8))
    assert [set(some) for some in tokens.tolist()] == [{0, 1, 2}, {0, 1, 2, 3}, {0, 1, 2, 3, 4}]


def test_a_draw_on_a_boundary_takes_the_later_token(kernels):
    rows = [Sampling(1.0, 0, top_p, draw) for top_p in (0.5, 1) for draw in (0, 0.25, 0.5, 1 - 2**-53)]
    assert_same_tokens(kernels, [3, 3, 3, 3, -np.inf], rows)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("low", [-np.inf, -3e38])
def test_masked_and_penalised_tokens_are_never_drawn(kernels, low):
    mixes = itertools.product([0, 1e-300, 1, 100], [0, 5], [0.9, 1], [0, 0.4, 1 - 2**-53])
    assert_same_tokens(kernels, [low, -2, low, -2, -2, low, low], [Sampling(*mix) for mix in mixes])


def test_a_row_that_is_not_finite_leaves_its_neighbours_alone(kernels):
    logits = floats(np.random.default_rng(0), 5, 301)
    logits[0, 300], logits[2, 70], logits[3] = np.nan, np.inf, -np.inf
    assert_same_tokens(kernels, logits, [Sampling(1.0, 40, 0.9, 0.6, 0.01)] * 5)


def test_a_threshold_and_its_ties_may_lie_in_any_tile(kernels):
    logits = np.full(9000, -30.0)
    logits[[5, 4100, 8999]], logits[8200] = 0, 1
    rows = [Sampling(1.0, 3, 1.0, 0.3), Sampling(1.0, 0, 0.7, 0.99), Sampling(1.0, 0, 1.0, 0.99)]
    assert_same_tokens(kernels, logits, [*rows, Sampling(0.0, 0, 1.0, 0.5)])


def test_draw_needs_nothing_from_the_host(kernels, monkeypatch):
    logits, launches = kernels.upload(floats(np.random.default_rng(0), 2, 9000)), []
    settings = [
        kernels.upload(sampling_settings([how] * 2)) for how in (Sampling(0, 0, 1, 0), Sampling(1, 5, 0.5, 0))
    ]
    monkeypatch.setattr(device, "launch", lambda kernel, grid, *_, **__: launches.append((kernel, grid)))
    monkeypatch.delattr(device, "to_device")
    monkeypatch.delattr(device, "to_host")
    with Operations() as seen:
        for one in settings:
            kernels.draw(logits, one)
    assert launches[:2] == launches[2:] and seen.names == {"new_empty"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.names.add(operation.overloadpacket.__name__)
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("count", [0, 20, 256])
def test_scores_keep_their_order_of_ties_without_a_sort(kernels, count):
    logits = floats(np.random.default_rng(0), 3, 151936).round()
    logits[1] = np.copysign(0, logits[1])
    logits[2, 7:] = -np.inf
    with Operations() as seen:
        actual = kernels.score(kernels.upload(logits), [1, 2, 3], count)
    expected = REFERENCE.score(torch.tensor(logits), [1, 2, 3], count)
    np.testing.assert_array_equal(actual.top_tokens, expected.top_tokens)
    np.testing.assert_allclose(actual.top, expected.top, atol=1e-4)
    assert "sort" not in seen.names


def real_logits(kind, rng, vocab):
    noise = floats(rng, vocab)
    if kind == "flat":
        return noise
    logits = 2.5 * noise + 12 - np.log1p(np.arange(vocab, dtype=np.float32))  # low ids are the common ones
    if kind == "masked":
        logits[rng.random(vocab) < 0.99] = -np.inf
    return torch.tensor(logits).bfloat16().float().numpy() if kind == "tied" else logits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "vocab"), [("peaked", 262144), ("tied", 151936), ("masked", 50257), ("flat", 20011)]
)
def test_a_real_vocabulary(kernels, kind, vocab):
    rng = np.random.default_rng(0)
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 0.8, 0), (1, 0, 0.95, 0), (1.5, 300, 1, 0.001)]
    rows = [Sampling(temperature, k, p, rng.random(), min_p) for temperature, k, p, min_p in filters]
    logits = np.stack([real_logits(kind, rng, vocab) for _ in rows])
    tokens = kernels.sample(kernels.upload(logits), rows)
    for row, how, token in zip(logits, rows, tokens, strict=True):
        assert_within_rounding(row, how, token)
    assert kernels.sample(kernels.upload(logits[2:3]), rows[2:3]) == tokens[2:3]
