"""Chooses which offloaded experts the page cache holds, when it has no room for them all.

Left alone it would keep the most recent, and a token's cycle through the layers defeats that. So only those
that the eviction policy prefers are read through it. The system can still take its memory back at any time.
"""

import os
from collections import deque
from collections.abc import Sequence
from functools import cached_property

from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertId, ExpertLayer
from expertd.worker.offload.direct import reopen_direct
from expertd.worker.offload.policy import EvictionPolicy


class PageCache:
    """All but `room` is for the holder of the expert cache's lock."""

    def __init__(self, checkpoint: Checkpoint, layers: Sequence[ExpertLayer], policy: EvictionPolicy) -> None:
        self.room: int | None = None  # in bytes; None if there is enough
        self._checkpoint, self._layers, self._policy = checkpoint, layers, policy
        self._sizes = [layer.experts[0].nbytes for layer in layers]
        self._held: set[ExpertId] = set()
        self._ranking: deque[ExpertId] = deque()  # coldest first
        self._held_bytes = self._offers = 0

    @property
    def bypass(self) -> Checkpoint | None:
        """What to read the others from, if room is short."""
        return None if self.room is None else self._direct

    def __contains__(self, key: ExpertId) -> bool:
        return key in self._held

    def admits(self, key: ExpertId) -> bool:
        """Whether an expert that a call needs is to be read through it."""
        room = self.room
        if room is None or not self._direct:
            return True
        self._rank()
        while self._held and self._held_bytes > room:
            self.drop(self._ranking[0])
        if key in self._held:
            return True
        size = self._sizes[key[0]]
        while self._held_bytes + size > room:
            if not self._held or not self._policy.prefers(key, self._ranking[0]):
                return False
            self.drop(self._ranking[0])
        self._held.add(key)
        self._ranking.append(key)
        self._held_bytes += size
        return True

    def drop(self, key: ExpertId) -> None:
        if key in self._held:
            self._held.remove(key)
            self._ranking.remove(key)
            self._held_bytes -= self._sizes[key[0]]
            for region in self._layers[key[0]].experts[key[1]].regions:
                fd = self._checkpoint.shards[region.file].fd
                os.posix_fadvise(fd, region.offset, region.nbytes, os.POSIX_FADV_DONTNEED)

    @cached_property
    def _direct(self) -> Checkpoint | None:
        return reopen_direct(self._checkpoint)

    def _rank(self) -> None:
        """Scores change slowly, so it sorts only after as many offers as it holds experts."""
        self._offers += 1
        if self._offers >= len(self._held):
            self._ranking, self._offers = deque(sorted(self._ranking, key=self._policy.score)), 0
