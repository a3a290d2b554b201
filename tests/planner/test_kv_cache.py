"""How the KV cache's budget is shared between the kinds of state."""

import itertools

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from expertd.config.groups import MemoryConfig
from expertd.hardware.topology import DeviceLayout
from expertd.models.state import StateSizes, blocks_for, window_blocks_for
from expertd.planner.kv_cache import CacheSizes
from expertd.planner.plan import GIB, MIB, plan, roles_of
from expertd.planner.requirements import Requirements
from expertd.planner.slots import ExpertSizes

QWEN_3_5 = StateSizes(full=20 << 10, recurrent=63 * MIB)
GEMMA_4 = StateSizes(full=20 << 10, windowed=200 << 10, window=1024)
GPT_OSS = StateSizes(full=24 << 10, windowed=24 << 10, window=128)
STATES = (
    QWEN_3_5,
    GEMMA_4,
    QWEN_3_5 + GEMMA_4,
    StateSizes(windowed=9999, window=21),
    StateSizes(recurrent=MIB),
)


@settings(max_examples=500)
@given(
    st.sampled_from([*STATES, StateSizes(full=999)]),
    st.integers(0, 250).map(lambda n: int(1.07**n * 16384)),
    st.sampled_from([100, 4096, 262144]),
    st.sampled_from([None, 1, 50, 4096]),
    st.sampled_from([1, 512]),
)
def test_the_pools_fit_the_budget_and_hold_the_longest_request(state, budget, context, asked, chunk):
    sizes = CacheSizes(state, context, chunk)
    assume((asked or 1) <= context and budget >= sizes.bytes_for(asked or 1))
    pools, longest = sizes.pools(budget, asked), asked or sizes.longest(budget)
    in_blocks = pools.blocks * state.full + pools.window_blocks * state.windowed
    assert 16 * in_blocks + pools.slots * state.recurrent <= budget
    assert 1 <= blocks_for(longest) <= pools.blocks
    assert pools.slots >= 2 if state.recurrent else not pools.slots
    held = min(window_blocks_for(state.window, chunk), blocks_for(longest))
    assert pools.window_blocks >= held if state.windowed else not pools.window_blocks


@pytest.mark.parametrize("state", [QWEN_3_5, GEMMA_4, GPT_OSS])
def test_more_memory_never_gives_a_much_shorter_context(state):
    """A whole slot or block of a window may take a little from it."""
    sizes = CacheSizes(state, 262144, 512)
    contexts = [sizes.longest(size * MIB) for size in range(130, 4000, 3)]
    rounding = max(state.recurrent, 16 * state.windowed) // state.full + 16
    assert all(later >= earlier - rounding for earlier, later in itertools.pairwise(contexts))


def test_small_windows_get_room_for_many_prefixes():
    assert CacheSizes(GPT_OSS, 131072, 512).pools(2 * GIB, None).window_blocks > 100 * window_blocks_for(
        128, 1
    )


def planned(state, free):
    """A model of 60 GiB, whose context is 262,144 tokens."""
    model = Requirements(ExpertSizes((6 * MIB,), (10240,)), 0, 4 * GIB, 0, CacheSizes(state, 262144, 512))
    return plan(
        model, roles_of(DeviceLayout(("cpu",), ("cpu",)), 10240, "auto"), {"cpu": free}, MemoryConfig()
    ).kv


def test_a_hybrid_gets_its_whole_context_and_many_sequences_if_memory_allows():
    qwen, gemma = planned(QWEN_3_5, 128 * GIB), planned(GEMMA_4, 128 * GIB)
    assert qwen.max_model_len == gemma.max_model_len == 262144
    assert qwen.pools.slots == 80 and gemma.pools.window_blocks > 16 * window_blocks_for(1024, 1)


def test_a_hybrid_that_must_offload_keeps_a_modest_context_and_its_snapshots():
    qwen, gemma = planned(QWEN_3_5, 24 * GIB), planned(GEMMA_4, 24 * GIB)
    assert qwen.max_model_len == gemma.max_model_len == 32768
    assert qwen.pools.slots == 15 and gemma.pools.window_blocks > 3 * window_blocks_for(1024, 1)
