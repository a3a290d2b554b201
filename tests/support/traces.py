"""Replays the experts that Granite chose through the real cache, moving nothing."""

from collections import Counter
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import numpy as np

from expertd.worker.cache import ExpertCache
from expertd.worker.policy import Policy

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
    cache = ExpertCache(capacity, mover, Policy(chats[0][1].shape[1], settings))
    for prefill, decode in chats:
        step(cache, prefill)
        counted -= cache.hits, cache.misses, mover.loads
        for token in decode:
            step(cache, token[None])
        counted += cache.hits, cache.misses, mover.loads
    return Replay(counted[0] / counted[:2].sum(), counted[2] / sum(len(decode) for _, decode in chats))
