"""Prefix affinity: chooses the router that has a conversation's earlier turns in its prefix cache.

A prompt continues a conversation if it begins with a whole earlier prompt. Two prompts that only begin
alike, as with one system prompt, do not count, so new conversations are spread over the routers.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

R = TypeVar("R", bound=Hashable)
_CAPACITY = 8192  # prompts, of which the least recently used is evicted
_TAIL_TOKENS = 4  # are ignored, since a template may end a prompt with tokens that the next turn lacks
_MIN_TOKENS = 16  # a router caches nothing shorter than a block
_MAX_BRANCHES = 4  # a prompt that is continued in more ways is a shared prefix, and not a conversation
# A router is overloaded if its load exceeds the lowest by this factor, and then by this many generations.
_OVERLOAD_FACTOR, _OVERLOAD_MARGIN = 1.25, 4
_HASH_BASE = 0x9E3779B1


class PrefixAffinity(Generic[R]):
    """R names one run of a router, so that a restarted one, whose cache is empty, has another name."""

    def __init__(self, capacity: int = _CAPACITY) -> None:
        # One entry for each remembered prompt. An unused one has length 0.
        self._lengths = np.zeros(capacity, np.int64)
        self._hashes = np.zeros(capacity, np.uint32)
        self._branches = np.zeros(capacity, np.int64)
        self._last_used = np.zeros(capacity, np.int64)
        self._routers: dict[int, R] = {}
        self._clock = self._turn = 0

    def choose(self, prompt: Sequence[int], loads: Mapping[R, int]) -> R:
        """`loads` has the open generations of each router that may be chosen. The choice is remembered."""
        hashes = _prefix_hashes(np.asarray(prompt, np.uint32)[:-_TAIL_TOKENS])
        if len(hashes) < _MIN_TOKENS:
            return min(loads, key=loads.__getitem__)
        entry, home = self._longest_match(hashes), None
        if entry is not None and self._lengths[entry] == len(hashes):  # another choice, or a retry
            home = self._routers[entry]
        else:
            if entry is not None:
                home = self._branch(entry)
            entry = self._add(hashes)
        if home is None or home not in loads or _is_overloaded(loads[home], min(loads.values())):
            home = self._least_loaded(loads)
        self._routers[entry] = home
        self._touch(entry)
        return home

    def _longest_match(self, hashes: NDArray[np.uint32]) -> int | None:
        fitting = np.flatnonzero((self._lengths > 0) & (self._lengths <= len(hashes)))
        matches = fitting[hashes[self._lengths[fitting] - 1] == self._hashes[fitting]]
        return int(matches[self._lengths[matches].argmax()]) if len(matches) else None

    def _branch(self, entry: int) -> R | None:
        """Counts one more continuation of that prompt, and gives its router unless there are too many."""
        self._branches[entry] += 1
        self._touch(entry)
        return self._routers[entry] if self._branches[entry] <= _MAX_BRANCHES else None

    def _add(self, hashes: NDArray[np.uint32]) -> int:
        entry = int(self._last_used.argmin())
        self._lengths[entry] = len(hashes)
        self._hashes[entry] = hashes[-1]
        self._branches[entry] = 0
        return entry

    def _touch(self, entry: int) -> None:
        self._clock += 1
        self._last_used[entry] = self._clock

    def _least_loaded(self, loads: Mapping[R, int]) -> R:
        """Equals take turns, or conversations that begin at a quiet time would all fill one cache."""
        lowest = min(loads.values())
        equals = [router for router, load in loads.items() if load == lowest]
        self._turn += 1
        return equals[(self._turn - 1) % len(equals)]


def _is_overloaded(load: int, lowest: int) -> bool:
    return load >= _OVERLOAD_FACTOR * lowest + _OVERLOAD_MARGIN


def _prefix_hashes(tokens: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A polynomial hash of every prefix, with no loop in Python. A collision costs only a cache miss."""
    terms = np.full(len(tokens), _HASH_BASE, np.uint32)
    np.cumprod(terms, out=terms)
    terms *= tokens
    return np.cumsum(terms, out=terms)
