"""Replays the experts that Granite chose through the real cache and the real placement, moving nothing."""

from collections import Counter
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import numpy as np

from expertd.planner.slots import Slots
from expertd.router.placement.assignment import place, spans
from expertd.router.placement.replicas import owners_of
from expertd.worker.offload.cache import ExpertCache
from expertd.worker.offload.policy import EvictionPolicy

with np.load(Path(__file__).parent.parent / "data/granite-routes.npz") as _routes:
    CHATS = [(_routes[f"prefill_{n}"], _routes[f"decode_{n}"]) for n in range(6)]


class NoMover:
    def __init__(self, cold_rows=10**9):
        self.loads, self._cold_rows = 0, cold_rows

    def load(self, key, slot):
        self.loads += 1
        done = Future()
        done.set_result(None)
        return done

    def computes_cold(self, rows):
        return rows <= self._cold_rows

    def install(self, *_):
        pass

    remove = release = install


def cache_of(capacity, mover, layers, settings=None):
    return ExpertCache(
        Slots([1] * layers, {1: capacity}), mover, EvictionPolicy(layers, settings), [1] * layers
    )


class Replay(NamedTuple):
    hit_rate: float
    loads_a_token: float


def step(cache, ids):
    """`ids[tokens, layers, k]` as one step."""
    for layer in range(ids.shape[1]):
        cache.run(layer, Counter(ids[:, layer].ravel().tolist()), len(ids), lambda *_: None)


def replay(capacity, settings=None, chats=CHATS):
    """One chat after another from an empty cache, prefills included. Only decode is counted."""
    mover, counted = NoMover(), np.zeros(3)
    layers = chats[0][1].shape[1]
    cache = cache_of(capacity, mover, layers, settings)
    for prefill, decode in chats:
        step(cache, prefill)
        counted -= cache.hits, cache.misses, mover.loads
        for token in decode:
            step(cache, token[None])
        counted += cache.hits, cache.misses, mover.loads
    return Replay(counted[0] / counted[:2].sum(), counted[2] / sum(len(decode) for _, decode in chats))


def busiest_shares(workers, tokens, spare=0.25):
    """The busiest worker's mean share of a call in each layer: with an even split, and as placed.

    The placement sees the load of every other token of each chat, and is scored on the rest, shuffled.
    """
    ids = np.concatenate([np.concatenate(chat) for chat in CHATS]).astype(np.int32)
    seen, unseen = ids[::2], np.random.default_rng(0).permutation(ids[1::2])
    layers, quotas = [32] * 24, np.full(workers, 768 / workers)
    load = np.concatenate([np.bincount(seen[:, n].ravel(), minlength=32) for n in range(24)]).astype(float)
    even = place(layers, quotas, np.zeros((workers, 768), bool))

    def busiest(placed, layer):
        owners = owners_of(placed[:, spans(layers)[layer]], np.ones(workers))
        calls = [unseen[n : n + tokens, layer] for n in range(0, len(unseen) - tokens + 1, tokens)]
        return np.mean([np.bincount(owners.of(call).ravel()).max() / call.size for call in calls])

    placed = place(layers, quotas, even, load, (quotas * spare).astype(int))
    return [np.array([busiest(one, layer) for layer in range(24)]) for one in (even, placed)]
