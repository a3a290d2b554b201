"""The transformers backend's state: a cache for each running sequence, and snapshots for later requests."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from expertd.models.hf.sequence_cache import SequenceCache
from expertd.models.state import PoolSizes, StateSizes
from expertd.router.engine.block_pool import BlockPool
from expertd.router.engine.sequence import Chunk, Sequence
from expertd_kernels import BLOCK_TOKENS


class _CacheSnapshot(NamedTuple):
    cache: SequenceCache  # never changes
    nbytes: int


class TransformersCaches:
    """A `StateKind`. These caches cannot share tokens or be wound back, so a snapshot is a whole copy.

    Snapshots take what the running sequences leave of the budget, and the least recently used goes first.
    """

    def __init__(self, blocks: BlockPool, pools: PoolSizes, sizes: StateSizes, max_batch_tokens: int) -> None:
        """`blocks` only counts tokens, and knows which prefixes have been seen."""
        self._blocks, self._sizes, self._max_batch_tokens = blocks, sizes, max_batch_tokens
        tokens = pools.blocks * sizes.full + pools.window_blocks * sizes.windowed
        self.budget = BLOCK_TOKENS * tokens + pools.slots * sizes.recurrent
        self._reserved: dict[Sequence, int] = {}
        self._running: dict[Sequence, SequenceCache] = {}
        self._resumed: dict[Sequence, _CacheSnapshot] = {}  # until its first step
        self._snapshots: OrderedDict[bytes, _CacheSnapshot] = OrderedDict()  # in the order of their eviction
        self._uncommitted: defaultdict[Sequence, list[_CacheSnapshot]] = defaultdict(list)

    def has_prefix(self, sequence: Sequence, position: int) -> bool:
        return not position or sequence.key_at(position) in self._snapshots

    def resume(self, sequence: Sequence) -> None:
        if sequence.computed:
            self._snapshots.move_to_end(key := sequence.key_at(sequence.computed))
            self._resumed[sequence] = self._snapshots[key]

    def has_room(self, sequence: Sequence) -> bool:
        """One alone always has, since the planner chose the context so."""
        others = sum(self._reserved.values()) - self._reserved.get(sequence, 0)
        return not others or others + self._needed(sequence) <= self.budget

    def grow(self, sequence: Sequence) -> None:
        self._reserved[sequence] = self._needed(sequence)

    def plan(self, chunks: list[Chunk]) -> None:
        self._uncommitted.clear()
        self._drop([key for key in self._snapshots if key not in self._blocks])
        self._make_room(0)

    def draft_room(self, sequence: Sequence) -> int:
        return 0

    def reserve_draft(self, sequence: Sequence) -> None:
        """It has room for none."""

    def release_draft(self, sequence: Sequence) -> None:
        """It has room for none."""

    def commit(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        for snapshot in self._uncommitted.pop(sequence, ()):
            self._snapshots[key := sequence.key_at(snapshot.cache.length)] = snapshot
            if snapshot.cache.length not in sequence.checkpoints:
                sequence.latest_snapshots = [key]

    def refresh(self, sequence: Sequence, position: int) -> None:
        if (key := sequence.key_at(position)) in self._snapshots:
            self._snapshots.move_to_end(key)

    def release(self, sequence: Sequence) -> None:
        for held in (self._reserved, self._running, self._resumed, self._uncommitted):
            held.pop(sequence, None)

    def withdraw(self, sequence: Sequence) -> None:
        self._drop(sequence.keys_so_far())

    def take(self, sequence: Sequence) -> SequenceCache:
        """Its cache, to extend and `put` back. After a failed step, that is from its latest snapshot."""
        cache = self._running.pop(sequence, None)
        if cache and cache.length == sequence.computed:
            return cache
        if snapshot := self._resumed.pop(sequence, None):
            is_shared = any(one is snapshot for one in (*self._snapshots.values(), *self._resumed.values()))
            return snapshot.cache.copy() if is_shared else snapshot.cache
        latest = next((key for key in reversed(sequence.keys_so_far()) if key in self._snapshots), None)
        return self._snapshots[latest].cache.copy() if latest else SequenceCache()

    def put(self, sequence: Sequence, cache: SequenceCache) -> None:
        self._running[sequence] = cache

    def offer(self, sequence: Sequence, cache: SequenceCache) -> None:
        """Takes a snapshot at a checkpoint, or after a whole block, since any step may be the last."""
        position = cache.length
        is_checkpoint = position in sequence.checkpoints
        is_wanted = is_checkpoint or (position == len(sequence.tokens) and position % BLOCK_TOKENS == 0)
        if not is_wanted or self.has_prefix(sequence, position) or cache.has_nan:
            return
        kept = []
        if not is_checkpoint:  # it takes the place of the one before, and is worth less than a checkpoint
            self._drop(sequence.latest_snapshots)
            kept = [sequence.key_at(max(sequence.checkpoints))] if any(sequence.checkpoints) else []
        if self._make_room(nbytes := cache.nbytes, kept):
            self._uncommitted[sequence].append(_CacheSnapshot(cache.copy(), nbytes))

    def _needed(self, sequence: Sequence) -> int:
        """Until the next step, a window holds on to the whole chunk too."""
        sizes, tokens = self._sizes, len(sequence.tokens)
        in_window = min(tokens, sizes.window + min(sequence.pending, self._max_batch_tokens))
        return tokens * sizes.full + in_window * sizes.windowed + sizes.recurrent

    def _make_room(self, nbytes: int, kept: Collection[bytes] = ()) -> bool:
        """Evicts nothing if that would not be enough."""
        uncommitted = sum(one.nbytes for own in self._uncommitted.values() for one in own)
        held = sum(one.nbytes for one in self._snapshots.values())
        excess = sum(self._reserved.values()) + uncommitted + held + nbytes - self.budget
        evicted = []
        for key, snapshot in self._snapshots.items():
            if excess > 0 and key not in kept:
                evicted.append(key)
                excess -= snapshot.nbytes
        if excess <= 0 or not nbytes:
            self._drop(evicted)
        return excess <= 0

    def _drop(self, keys: list[bytes]) -> None:
        for key in keys:
            self._snapshots.pop(key, None)
