"""Budgets cut into slots, for layers whose experts differ in size."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from expertd.planner.slots import ExpertSizes
from expertd.router.placement.assignment import place

SMALL, LARGE = 2_654_208, 3_059_712  # Qwen3-30B-A3B's in Q4_K_M, where `down` is Q4_K or Q6_K
QWEN = ExpertSizes(tuple(LARGE if n < 6 or n >= 42 or n % 3 == 2 else SMALL for n in range(48)), (128,) * 48)


def test_a_whole_model_takes_its_stored_size():
    slots = QWEN.slots(None)
    assert (slots.capacity, slots.nbytes) == (6144, 3072 * (SMALL + LARGE))
    assert tuple(pool.size for pool in slots.of_layer) == QWEN.sizes


def test_a_budget_for_one_expert_holds_any():
    slots = QWEN.slots(LARGE)
    assert slots.capacity == 1 and {pool.size for pool in slots.of_layer} == {LARGE}


@pytest.mark.parametrize("workers", [2, 3, 5, 6, 7])
def test_the_budget_for_a_placement_holds_it(workers):
    placed = place(QWEN.counts, np.full(workers, 6144 / workers), np.zeros((workers, 6144), bool))
    for own in placed:
        sizes = np.repeat(QWEN.sizes, 128)[own]
        pools = QWEN.slots(QWEN.bytes_for_placed(len(sizes))).pools
        assert all((sizes == pool.size).sum() <= len(pool.slots) for pool in pools)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=5), st.integers(9, 300))
def test_slots_lie_side_by_side_within_the_budget(layers, budget):
    sizes = ExpertSizes(*zip(*layers, strict=True))
    slots = sizes.slots(budget)
    spans = [slots.span(slot) for slot in range(slots.capacity)]
    assert all(a.stop == b.start for a, b in pairwise(spans)) and spans[-1].stop == slots.nbytes <= budget
    assert all(
        pool.slots and pool.size >= size for pool, size in zip(slots.of_layer, sizes.sizes, strict=True)
    )
    assert sizes.slots(slots.nbytes).pools == slots.pools  # a worker is given the planner's figure
