"""The cache and its policy, with a mover that holds names and no weights."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from expertd.planner.slots import ExpertSizes
from expertd.weights.experts import expert_ids
from expertd.worker.offload.cache import ExpertCache
from expertd.worker.offload.device_cache import DeviceCache
from expertd.worker.offload.policy import EvictionPolicy
from expertd.worker.offload.rates import MissRates
from tests.support.traces import CHATS, NoMover, cache_of, replay, step

LAYERS, EXPERTS = 2, 12
keys = st.lists(st.tuples(st.integers(0, LAYERS - 1), st.integers(0, EXPERTS - 1)), max_size=12, unique=True)
faults = st.lists(st.sampled_from(["", "", "slow", "slow", "fails", "refused"]), max_size=6)


class Failure(Exception):
    pass


class Slots:
    """Copies run on threads. Using a slot that is being written, or holds another expert, is an error."""

    def __init__(self, cold_rows):
        self.content, self.table, self.writing, self.faults = {}, {}, set(), []
        self._cold_rows, self.threads = cold_rows, ThreadPoolExecutor(3)

    def load(self, key, slot):
        assert slot not in self.table.values() and slot not in self.writing
        fault = self.faults.pop(0) if self.faults else ""
        if fault == "refused":
            raise Failure
        self.writing.add(slot)
        self.content[slot] = None
        return self.threads.submit(self._copy, key, slot, fault)

    def _copy(self, key, slot, fault):
        time.sleep(0.002 if fault == "slow" else 0)
        self.content[slot] = None if fault == "fails" else key
        self.writing.remove(slot)
        if fault == "fails":
            raise Failure

    def install(self, key, slot):
        self.table[key] = slot

    def remove(self, key):
        del self.table[key]

    def release(self, slots):
        self.content |= dict.fromkeys(slots)

    def computes_cold(self, rows):
        return rows <= self._cold_rows


class DeviceSlots(Slots):
    tables = (SimpleNamespace(shape=SimpleNamespace(experts=EXPERTS)),)
    pinned = ()

    def __init__(self, cold_rows):
        super().__init__(5 if cold_rows == 2 else cold_rows)  # the rows of a call, and not of an expert
        self.rates = MissRates(1.0, 0.0, 1.0, 1.0)
        self.threads = ThreadPoolExecutor(2 * EXPERTS)

    def load(self, key, slot):
        done = super().load(key, slot)
        done.add_done_callback(lambda _: done.cancelled() and self.writing.remove(slot))
        return done

    def write_back(self, key, slot, expendable):
        assert self.content[slot] == key

    def cpu_can_read(self, key):
        return key[1] % 3 > 0

    def show_to_cpu(self, key):
        assert self.cpu_can_read(key)


class CacheMachine(RuleBasedStateMachine):
    mover_class, cache_class = Slots, ExpertCache

    def prefetches(self):
        return getattr(self.cache, "_prefetches", ())

    @initialize(
        budget=st.integers(3, 50),
        sizes=st.sampled_from([(3, 3), (3, 2), (1, 3)]),
        cold_rows=st.sampled_from([0, 2, 100]),
    )
    def start(self, budget, sizes, cold_rows):
        self.mover = self.mover_class(cold_rows)
        self.slots = ExpertSizes(sizes, (EXPERTS,) * LAYERS).slots(budget)
        self.cache = self.cache_class(self.slots, self.mover, EvictionPolicy(LAYERS), sizes)
        self.cache.expect(expert_ids([EXPERTS] * LAYERS))

    @rule(
        layer=st.integers(0, LAYERS - 1),
        counts=st.lists(st.integers(0, 4), min_size=EXPERTS, max_size=EXPERTS),
        rows=st.sampled_from([4, 100]),
        faults=faults,
        kernel_fails=st.sampled_from([False] * 5 + [True]),
    )
    def call(self, layer, counts, rows, faults, kernel_fails):
        def compute(experts, cold):
            assert [self.mover.content[self.mover.table[layer, e]] for e in experts] == [
                (layer, e) for e in experts
            ]
            if kernel_fails:
                raise Failure
            assert all(self.mover.computes_cold(counts[expert]) for expert in cold)
            done.extend(experts + cold)

        needed, done, self.mover.faults = np.flatnonzero(counts).tolist(), [], list(faults)
        hits, misses = self.cache.hits, self.cache.misses
        prefetching = bool(self.prefetches())  # A prefetch's failure is reported by the next call.
        resident = sum((layer, expert) in self.cache for expert in needed)
        try:
            self.cache.run(layer, {e: counts[e] for e in needed}, rows, compute)
        except Failure:
            assert kernel_fails or prefetching or {"fails", "refused"} & set(faults)
        else:
            assert sorted(done) == needed
        assert (self.cache.hits - hits, self.cache.misses - misses) == (resident, len(needed) - resident)

    @rule(keys=keys, faults=faults)
    def fill(self, keys, faults):
        wanted = Counter(self.slots.of_layer[layer] for layer, _ in {*self.cache, *keys})
        self.mover.faults = list(faults)
        expected = sum(min(count, len(pool.slots)) for pool, count in wanted.items())
        try:
            self.cache.fill(keys)
        except Failure:
            assert {"fails", "refused"} & set(faults)
        else:
            assert len(self.cache) == expected  # so no failure has leaked a slot

    @rule(keys=keys)
    def offload(self, keys):
        self.cache.offload(keys)
        assert not self.cache.keys() & set(keys)

    @invariant()
    def slots_hold_what_the_cache_says(self):
        loading = [load.slot for load in self.prefetches()]
        assert set(self.mover.writing) <= set(loading) and self.mover.table == dict(self.cache)
        free = [slot for pool in self.cache._pools.values() for slot in pool.free]
        assert sorted([*free, *loading, *self.cache.values()]) == list(range(self.slots.capacity))
        assert all(
            self.mover.content[slot] == key and slot in self.slots.of_layer[key[0]].slots
            for key, slot in self.cache.items()
        )

    def teardown(self):
        self.mover.threads.shutdown()


TestCache = CacheMachine.TestCase
TestCache.settings = settings(max_examples=60, stateful_step_count=25)


class DeviceCacheMachine(CacheMachine):
    mover_class, cache_class = DeviceSlots, DeviceCache

    @rule(faults=faults)
    def large_chunk(self, faults):
        self.call(0, [4] * EXPERTS, 200, faults, kernel_fails=False)

    @invariant()
    def each_expert_is_ranked_or_streamed(self):
        ranked = [key for pool in self.cache._pools.values() for key in pool.ranking]
        streamed = {key for pool in self.cache._streamed for key in pool}
        assert sorted([*ranked, *streamed]) == sorted(
            [*self.cache, *(load.key for load in self.prefetches())]
        )


TestDeviceCache = pytest.mark.slow(DeviceCacheMachine.TestCase)
TestDeviceCache.settings = settings(max_examples=60, stateful_step_count=25)


def test_resident_experts_compute_while_a_slow_copy_runs():
    mover, computed, order = Slots(cold_rows=0), threading.Event(), []
    cache = cache_of(2, mover, LAYERS)
    cache.fill([(0, 0)])
    copy = mover._copy
    mover._copy = lambda *arguments: (computed.wait(30), order.append("copied"), copy(*arguments))
    cache.run(0, {0: 1, 1: 1}, 1, lambda experts, cold: (order.append(experts), computed.set()))
    assert order == [[0], "copied", [1]]


@pytest.mark.parametrize(("capacity", "least"), [(96, 0.28), (192, 0.47), (384, 0.75)])
def test_decode_hit_rates_on_granites_routes(capacity, least):
    assert replay(capacity).hit_rate >= least


def test_the_policy_follows_another_model_whose_favourites_change():
    """64 experts, top 4, Zipf's law, and new favourites in each chat. The yardstick knows them beforehand."""
    rng, chats, known = np.random.default_rng(0), [], []
    for _ in range(3):
        ranks = np.array([rng.permutation(64) for _ in range(6)])
        ids = (rng.gumbel(size=(340, 6, 64)) - np.log(ranks + 1)).argsort()[..., -4:]
        chats.append((ids[:40], ids[40:]))
        known.append((np.take_along_axis(ranks[None], ids[40:], 2) < 8).mean())
    assert replay(6 * 8, chats=chats).hit_rate >= 0.9 * np.mean(known)


@pytest.mark.parametrize(("cold_rows", "most_lost"), [(10**9, 0), (0, 16)], ids=["computed cold", "loaded"])
def test_a_long_prefill_does_not_flush_what_decode_uses(cold_rows, most_lost):
    cache = cache_of(192, NoMover(cold_rows), 24)
    for token in CHATS[0][1]:
        step(cache, token[None])
    before = set(cache)
    for _ in range(20):
        step(cache, np.concatenate([decode for _, decode in CHATS[1:4]]))
    assert len(before - cache.keys()) <= most_lost
