"""Narrow rows and terms, against exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

from expertd_kernels.cpu import CpuKernels, _native
from expertd_kernels.fixed_point import ReferenceFixedPoint
from tests.support.kernels import floats

REFERENCE = ReferenceFixedPoint()


@pytest.fixture(params=_native.builds())
def fixed(request):
    return CpuKernels(2, build=request.param).fixed_point


def narrowed(fixed, x):
    fixed.narrow(x, out := np.empty((len(x), 1 + x.shape[1]), np.int16))
    return fixed.widen(out)


def folded(fixed, y, tokens, weights):
    out = np.empty((len(y), 2 + y.shape[1]), np.int32)
    return out[: fixed.fold(y, np.int32(tokens), np.float32(weights), out)]


def scattered(rng, rows, width, binades):
    return floats(rng, rows, width) * np.float32(2.0 ** rng.integers(-binades, binades + 1, (rows, 1)))


def test_a_narrow_row_keeps_15_bits_of_its_largest_value_at_any_scale(fixed):
    x = scattered(np.random.default_rng(0), 200, 37, 100)
    x[0], x[1, 0], x[2] = 0, np.finfo(np.float32).max, -np.nextafter(np.float32(1), 0)
    assert (np.abs(narrowed(fixed, x) - x) <= np.abs(x).max(1, keepdims=True) * 2.0**-14).all()
    assert np.array_equal(narrowed(fixed, x), narrowed(REFERENCE, x))


@pytest.mark.parametrize("binades", [0, 3, 8, 14, 100])
def test_any_grouping_of_a_tokens_pairs_gives_the_exact_sum_of_their_rounded_outputs(fixed, binades):
    rng, tokens = np.random.default_rng(binades), np.repeat(range(20), 9)
    y, weights = scattered(rng, 180, 19, binades), floats(rng, 1, 180)[0]
    y[1::9], weights[1::9], weights[5::18] = y[::9], -weights[::9], 0  # what cancels uncovers the smallest
    alone = folded(REFERENCE, y, range(180), weights)
    rounded = [[Fraction(2) ** grid * value for value in values] for _, grid, *values in alone.tolist()]
    exact = np.array(rounded).reshape(20, 9, 19).sum(1).astype(np.float64).astype(np.float32)
    for workers in (1, 2, 3, 9):
        owners = rng.integers(0, workers, 180)
        parts = [
            folded(fixed, y[own], tokens[own], weights[own]) for own in owners == np.arange(workers)[:, None]
        ]
        assert np.array_equal(fixed.total(parts[::-1], 20, 19), exact)
        if binades <= 3:
            assert np.array_equal(REFERENCE.total([folded(REFERENCE, y, tokens, weights)], 20, 19), exact)


def test_a_sum_that_would_overflow_takes_a_second_term(fixed):
    y = np.full((1100, 5), np.nextafter(np.float32(1), 0))
    terms = folded(fixed, y, [0] * 1100, [1] * 1100)
    assert len(terms) == 3 and (fixed.total([terms], 1, 5) == 1100).all()


@pytest.mark.parametrize(("value", "weight"), [(np.nan, 1), (np.inf, 0), (1, np.nan), (3e38, 2)])
def test_what_is_not_finite_spoils_its_own_token_alone(fixed, value, weight):
    y = np.ones((5, 3), np.float32)
    y[2, 1] = value
    for one in (fixed, REFERENCE):
        result = one.total([folded(one, y, [0, 1, 1, 1, 3], [1, 1, weight, 1, 2])], 4, 3)
        np.testing.assert_array_equal(result, np.float32([[1], [np.nan], [0], [2]]).repeat(3, 1))


@pytest.mark.parametrize("head", [(2, 0), (-1, 0), (0, 128), (0, -121)])
def test_a_term_for_no_token_or_on_no_grid_is_refused(fixed, head):
    with pytest.raises(ValueError, match="no such token or grid"):
        fixed.total([np.int32([[*head, 1]])], 2, 1)
