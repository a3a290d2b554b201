"""Shares, placement and the choice of replica, with no process."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expertd.router.placement.assignment import cover, imbalance, place, spans
from expertd.router.placement.quotas import Speed, quotas
from expertd.router.placement.replicas import owners_of
from tests.support.traces import busiest_shares

FAST = Speed(5e-5, 4e-4)
layer_lists = st.builds(lambda experts, layers: [experts] * layers, st.integers(1, 20), st.integers(1, 6))
any_layers = st.lists(st.integers(1, 20), min_size=1, max_size=5)


def evenly(layers, workers, held=None, **options):
    held = np.zeros((workers, sum(layers)), bool) if held is None else held
    return place(layers, np.full(workers, sum(layers) / workers), held, **options)


def skewed(seed, count):
    return np.random.default_rng(seed).pareto(1.5, count) + 0.1


@settings(max_examples=200)
@given(any_layers, st.integers(1, 9))
def test_equal_shares_differ_by_at_most_one(layers, workers):
    placed = evenly(layers, workers)
    assert (placed.sum(0) == 1).all()
    for span in [*spans(layers), slice(None)]:
        assert np.ptp(placed[:, span].sum(1)) <= 1
    assert (evenly(layers, workers, placed) == placed).all()


@settings(max_examples=200)
@given(layer_lists, st.integers(1, 8))
def test_a_newcomer_takes_its_share_and_little_else_moves(layers, workers):
    held = np.vstack([evenly(layers, workers), np.zeros(sum(layers), bool)])
    placed = evenly(layers, workers + 1, held)
    assert np.ptp(placed.sum(1)) <= 1
    assert (placed & ~held)[:-1].sum() <= workers // 2  # from rounding


@given(any_layers, st.integers(2, 9), st.data())
def test_a_replacement_gets_just_what_was_lost(layers, workers, data):
    before, lost = evenly(layers, workers), data.draw(st.integers(0, workers - 1))
    held = before & (np.arange(workers) != lost)[:, None]
    assert (evenly(layers, workers, held) == before).all()
    covered = cover(held, np.arange(workers) != lost)
    assert (covered >= held).all() and (covered.sum(0) == 1).all() and not covered[lost].any()
    assert np.ptp(np.delete((covered & ~held).sum(1), lost)) <= 1


@given(any_layers, st.lists(st.integers(0, 5), min_size=2, max_size=6).filter(any), st.integers(0, 99))
def test_any_start_gives_each_worker_its_share_and_no_more_replicas_than_it_has_room_for(
    layers, weights, seed
):
    rng, total = np.random.default_rng(seed), sum(layers)
    counts, spare = np.array(weights) * total / sum(weights), rng.integers(0, 9, len(weights))
    held, load = rng.random((len(weights), total)) < 0.3, skewed(seed, total) * rng.integers(0, 2, total)
    assert (abs(place(layers, counts, held, load).sum(1) - counts) < 1).all()
    placed = place(layers, counts, held, load, spare)
    assert placed.any(0).all() and (placed.sum(1) <= np.ceil(counts) + spare * (counts > 0)).all()


def test_load_is_evened_out_by_few_moves_and_the_hottest_are_replicated():
    layers, counts, held = [32] * 4, np.full(4, 32.0), evenly([32] * 4, 4)
    load = np.where(held[0], 3.0, 1.0)
    placed = evenly(layers, 4, held, load=load)
    assert imbalance(layers, held, counts, load) == 2 and imbalance(layers, placed, counts, load) <= 1.1
    assert (placed & ~held).sum() == 4 * 12
    assert (evenly(layers, 4, placed, load=load) == placed).all()
    load[5::32] = 9
    copies = evenly(layers, 4, placed, load=load, spare=np.ones(4, int)).sum(0)
    assert np.flatnonzero(copies > 1).tolist() == [5, 37, 69, 96]  # the last free slot is beside 101


@pytest.mark.parametrize(
    ("speeds", "capacities", "expected"),
    [
        ([FAST, Speed(3e-4, 5e-4)], [600, 600], [300, 300]),  # within the noise
        ([FAST, FAST, FAST], [600, 100, 600], [250, 100, 250]),
        ([FAST, FAST], [100, 200], [250, 350]),  # the same number offloaded on each
        ([FAST, FAST, Speed(5e-5, 4e-3)], [600] * 3, [300, 300, 0]),  # slow cores
        ([FAST, FAST, Speed(5e-3, 4e-4)], [600] * 3, [300, 300, 0]),  # a slow link
        ([FAST, Speed(5e-2, 4e-4)], [100, 600], [600, 0]),  # slower even than offloading
        ([Speed(5e-5, 1e-5), Speed(5e-4, 2e-4)], [100, 600], [100, 500]),  # but faster than that
    ],
)
def test_shares_follow_memory_and_speed(speeds, capacities, expected):
    assert quotas(speeds, capacities, 600, 8 << 20) == pytest.approx(expected)


@given(st.integers(1, 4), st.floats(2, 50), st.floats(0, 0.01))
def test_a_slower_worker_gets_less_and_never_lengthens_a_call(fast, slowdown, latency):
    speeds = [FAST] * fast + [Speed(latency, FAST.expert * slowdown)]
    calls, work = np.array(speeds).T

    def call_seconds(counts):
        needed = np.random.default_rng(1).multinomial(8, counts / counts.sum(), 5000)
        return ((needed > 0) * calls + needed * work).max(1).mean()

    counts = quotas(speeds, [600] * len(speeds), 600, 1 << 20)
    assert counts[-1] < counts[0]
    assert call_seconds(counts) <= call_seconds(np.array([600 / fast] * fast + [0])) * (1 + 1e-9)


def test_a_worker_of_half_the_speed_still_helps():
    counts = quotas([FAST, Speed(5e-5, 8e-4)], [600, 600], 600, 1 << 20)
    assert 100 < counts[1] < 250


@given(st.integers(0, 99), st.integers(0, 70), st.integers(2, 5))
def test_rows_go_only_to_workers_that_hold_their_expert(seed, tokens, workers):
    rng = np.random.default_rng(seed)
    placed, ids = (
        cover(rng.random((workers, 9)) < 0.4, np.ones(workers)),
        rng.integers(-1, 9, (tokens, 3), np.int32),
    )
    chosen = owners_of(placed, rng.random(workers) + 0.1).of(ids)
    assert chosen.dtype == np.int32 and placed[chosen, ids][ids >= 0].all()


def test_rows_go_to_the_least_loaded_replica():
    placed = np.array([[1, 0, 1], [0, 1, 1]], bool)
    owners = owners_of(placed, np.ones(2))
    assert [owners.of(np.int32([[own, 2]])).tolist() for own in (0, 1)] == [[[0, 1]], [[1, 0]]]
    assert sorted(owners.of(np.int32([[2]])).item() for _ in range(4)) == [0, 0, 1, 1]
    assert np.bincount(owners.of(np.full((64, 1), 2, np.int32)).ravel()).tolist() == [32, 32]
    slow = owners_of(placed, np.array([1, 3.0]))
    assert np.bincount(slow.of(np.full((64, 1), 2, np.int32)).ravel()).tolist() == [48, 16]


@pytest.mark.parametrize("workers", [4, 8, 32])
def test_spare_slots_relieve_the_busiest_worker_in_every_layer_of_granite(workers):
    even, placed = busiest_shares(workers, tokens=16)
    assert (placed < even).all()
