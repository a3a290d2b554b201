"""Accounts for all that sequences keep between steps, and for the prefix cache. It holds no tensor.

A prefix can be reused up to a block's end where every kind of state still has it. Layers that keep every
token have them all. The others cannot keep one for every block, so they favour a sequence's checkpoints and
its end.
"""

from collections.abc import Sequence as Several
from typing import Protocol, Self

from expertd.models.state import PoolSizes, blocks_for, window_blocks_for
from expertd.router.engine.block_pool import BlockPool
from expertd.router.engine.resume_points import END_MARGIN, ResumePoints, block_start
from expertd.router.engine.sequence import Chunk, Sequence
from expertd_kernels import BLOCK_TOKENS

# Drafts evict no snapshot while snapshots have at most this share of the slots. Old ones would otherwise
# fill the pool in time, and leave none for drafts.
_SNAPSHOT_SHARE = 0.75


class StateKind(Protocol):
    """Positions at which a sequence resumes, and its checkpoints, are multiples of `BLOCK_TOKENS`."""

    def has_prefix(self, sequence: Sequence, position: int) -> bool: ...

    def resume(self, sequence: Sequence) -> None:
        """Takes what the cache has of its first `computed` tokens."""

    def has_room(self, sequence: Sequence) -> bool: ...

    def grow(self, sequence: Sequence) -> None:
        """Takes what its next chunk needs, once `has_room` has said so."""

    def plan(self, chunks: list[Chunk]) -> None:
        """Comes before each step. It undoes the plan of a step that was not committed."""

    def draft_room(self, sequence: Sequence) -> int:
        """The longest draft that it has spare state for, once the step is planned."""

    def reserve_draft(self, sequence: Sequence) -> None: ...

    def release_draft(self, sequence: Sequence) -> None:
        """Gives back what it holds beyond its tokens."""

    def commit(self, chunk: Chunk) -> None: ...

    def refresh(self, sequence: Sequence, position: int) -> None:
        """Makes what the cache has of that prefix the last to be evicted."""

    def release(self, sequence: Sequence) -> None: ...

    def withdraw(self, sequence: Sequence) -> None:
        """Takes its prefixes out of the cache."""


def _finished_blocks(chunk: Chunk) -> range:
    return range(chunk.start // BLOCK_TOKENS, chunk.end // BLOCK_TOKENS)


def _trim(pool: BlockPool, blocks: list[int], count: int) -> None:
    pool.release(blocks[count:])
    del blocks[count:]


class WindowBlocks:
    """The blocks of the layers with a sliding window. A sequence gives up those behind it."""

    def __init__(self, pool: BlockPool, window: int, max_batch_tokens: int) -> None:
        self.pool, self._window, self._max_batch_tokens = pool, window, max_batch_tokens

    def has_prefix(self, sequence: Sequence, position: int) -> bool:
        return all(sequence.key(block) in self.pool for block in reversed(self._needed_at(position)))

    def resume(self, sequence: Sequence) -> None:
        needed = self._needed_at(sequence.computed)
        sequence.first_window_block = needed.start
        sequence.window_blocks = self.pool.share(map(sequence.key, needed))

    def has_room(self, sequence: Sequence) -> bool:
        """For the whole prompt's passage, so that it does not start what it cannot finish."""
        rest = blocks_for(len(sequence.tokens)) - sequence.first_window_block
        most = min(rest, window_blocks_for(self._window, self._max_batch_tokens))
        return most - len(sequence.window_blocks) <= self.pool.available

    def grow(self, sequence: Sequence) -> None:
        end = blocks_for(min(len(sequence.tokens), sequence.computed + self._max_batch_tokens))
        sequence.window_blocks += self.pool.take(
            end - sequence.first_window_block - len(sequence.window_blocks)
        )

    def plan(self, chunks: list[Chunk]) -> None:
        """A repeated step writes the same keys and values to the same blocks."""

    def draft_room(self, sequence: Sequence) -> int:
        end = sequence.first_window_block + len(sequence.window_blocks) + self.pool.available
        return end * BLOCK_TOKENS - len(sequence.tokens)

    def reserve_draft(self, sequence: Sequence) -> None:
        needed = blocks_for(len(sequence.tokens) + len(sequence.draft)) - sequence.first_window_block
        sequence.window_blocks += self.pool.take(needed - len(sequence.window_blocks))

    def release_draft(self, sequence: Sequence) -> None:
        _trim(
            self.pool, sequence.window_blocks, blocks_for(len(sequence.tokens)) - sequence.first_window_block
        )

    def commit(self, chunk: Chunk) -> None:
        sequence, first = chunk.sequence, chunk.sequence.first_window_block
        for block in _finished_blocks(chunk):
            self.pool.publish(sequence.window_blocks[block - first], sequence.key(block))
        kept = *sequence.checkpoints, *sequence.earlier_branches
        for block in range(first, self._needed_at(block_start(chunk.end)).start):
            is_kept = any(block in self._needed_at(position) for position in kept)
            self.pool.release([sequence.window_blocks.pop(0)], evict_first=not is_kept)
            sequence.first_window_block += 1

    def refresh(self, sequence: Sequence, position: int) -> None:
        self.pool.refresh(map(sequence.key, reversed(self._needed_at(position))))

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.window_blocks)
        sequence.window_blocks = []

    def withdraw(self, sequence: Sequence) -> None:
        self.pool.withdraw(sequence.keys_so_far())

    def _needed_at(self, position: int) -> range:
        return range(max(position - self._window + 1, 0) // BLOCK_TOKENS, position // BLOCK_TOKENS)


class RecurrentSlots:
    """A step reads a sequence's state from one slot and writes it to another, so it can be repeated.

    A slot never changes once it is committed, so a snapshot is only a slot that is published as blocks are.
    """

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self._running: set[Sequence] = set()
        self._planned: list[Sequence] = []

    def has_prefix(self, sequence: Sequence, position: int) -> bool:
        return not position or sequence.key_at(position) in self.pool

    def resume(self, sequence: Sequence) -> None:
        self._running.add(sequence)
        if sequence.computed:
            (sequence.slot,) = self.pool.share([key := sequence.key_at(sequence.computed)])
            for other in self._running:  # it is no longer that one's to withdraw
                other.latest_snapshots = [own for own in other.latest_snapshots if own != key]

    def has_room(self, sequence: Sequence) -> bool:
        return 2 * len(self._running) <= self.pool.count

    def grow(self, sequence: Sequence) -> None:
        """Its state has one size."""

    def plan(self, chunks: list[Chunk]) -> None:
        for sequence in self._planned:
            self._drop_targets(sequence)
        self._planned = [chunk.sequence for chunk in chunks]
        for sequence, _, end in chunks:
            (sequence.targets[end],) = self.pool.take(1)
        for chunk in chunks:
            for position in self._new_snapshots(chunk):
                if position != chunk.end and self.pool.available:
                    (chunk.sequence.targets[position],) = self.pool.take(1)

    def draft_room(self, sequence: Sequence) -> int:
        return max(self.pool.available - min(self.pool.idle, int(_SNAPSHOT_SHARE * self.pool.count)), 0)

    def reserve_draft(self, sequence: Sequence) -> None:
        """Any of its tokens may be the last that is accepted, so each has a target."""
        sequence.targets.update(enumerate(self.pool.take(len(sequence.draft)), len(sequence.tokens) + 1))

    def release_draft(self, sequence: Sequence) -> None:
        """The commit drops its targets, or else the next plan does."""

    def commit(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        self._drop_source(sequence)
        for position in self._new_snapshots(chunk):
            if position not in sequence.targets:
                continue
            self.pool.publish(sequence.targets[position], key := sequence.key_at(position))
            if position not in sequence.checkpoints:
                sequence.latest_snapshots.append(key)
        sequence.slot = sequence.targets.pop(chunk.end)
        self._drop_targets(sequence)
        kept = 2 if chunk.end % BLOCK_TOKENS < END_MARGIN else 1
        self.pool.withdraw(sequence.latest_snapshots[:-kept])
        del sequence.latest_snapshots[:-kept]
        for position in filter(None, sequence.checkpoints):  # so that they outlast all sequences' latest
            self.refresh(sequence, position)

    def refresh(self, sequence: Sequence, position: int) -> None:
        self.pool.refresh([sequence.key_at(position)])

    def release(self, sequence: Sequence) -> None:
        self._running.discard(sequence)
        self._drop_source(sequence)
        self._drop_targets(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        self.pool.withdraw(sequence.keys_so_far())

    def _new_snapshots(self, chunk: Chunk) -> list[int]:
        """At its checkpoints, and at its last whole block, since any chunk may turn out to be the last."""
        sequence, start, end = chunk
        positions = sorted(one for one in {*sequence.checkpoints, block_start(end)} if start < one <= end)
        return [position for position in positions if not self.has_prefix(sequence, position)]

    def _drop_source(self, sequence: Sequence) -> None:
        if sequence.slot >= 0:
            self.pool.release([sequence.slot])
        sequence.slot = -1

    def _drop_targets(self, sequence: Sequence) -> None:
        self.pool.release(list(sequence.targets.values()))
        sequence.targets.clear()


class StateManager:
    """`blocks` has a block for every 16 tokens of a sequence, whether or not any layer keeps them all."""

    def __init__(self, blocks: BlockPool, others: Several[StateKind] = ()) -> None:
        self.blocks, self.others, self._resume_points = blocks, others, ResumePoints()

    @classmethod
    def of(cls, pools: PoolSizes, idle_limit: int, window: int, max_batch_tokens: int) -> Self:
        others: list[StateKind] = []
        if pools.window_blocks:
            others.append(WindowBlocks(BlockPool(pools.window_blocks), window, max_batch_tokens))
        if pools.slots:
            others.append(RecurrentSlots(BlockPool(pools.slots)))
        return cls(BlockPool(pools.blocks, idle_limit), others)

    def cached_prefix(self, sequence: Sequence) -> int:
        """The position that it would resume from."""
        position = self.blocks.prefix_length(sequence.reusable_keys()) * BLOCK_TOKENS
        while not all(kind.has_prefix(sequence, position) for kind in self.others):
            position -= BLOCK_TOKENS
        return position

    def admit(self, sequence: Sequence) -> bool:
        """Starts it from its longest cached prefix, if there is room for it."""
        keys = sequence.reusable_keys()
        shared, position = self.blocks.prefix_length(keys) * BLOCK_TOKENS, self.cached_prefix(sequence)
        sequence.computed, sequence.blocks = position, self.blocks.share(keys[: position // BLOCK_TOKENS])
        for kind in self.others:
            kind.resume(sequence)
        if not self.grow(sequence):
            self._give_back(sequence)
            return False
        if self.others:
            sequence.checkpoints, branches, sequence.earlier_branches = self._resume_points.plan(
                sequence, shared
            )
            self._resume_points.note_branches(sequence, branches)
            self._refresh(sequence)
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Takes what its next chunk needs, or nothing if there is too little of any kind."""
        more = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        if more > self.blocks.available or not all(kind.has_room(sequence) for kind in self.others):
            return False
        sequence.blocks += self.blocks.take(more)
        for kind in self.others:
            kind.grow(sequence)
        return True

    def plan(self, chunks: list[Chunk]) -> None:
        for kind in self.others:
            kind.plan(chunks)

    def draft_room(self, sequence: Sequence) -> int:
        """A draft may borrow any available block, which the sequence's next tokens would take anyway."""
        room = (len(sequence.blocks) + self.blocks.available) * BLOCK_TOKENS - len(sequence.tokens)
        return min([room, *(kind.draft_room(sequence) for kind in self.others)])

    def with_draft(self, chunk: Chunk, draft: list[int]) -> Chunk:
        """Adds to a planned chunk as much of a draft as there is room for, until `release_draft`."""
        sequence = chunk.sequence
        sequence.draft = draft[: self.draft_room(sequence)]
        end = chunk.end + len(sequence.draft)
        sequence.blocks += self.blocks.take(blocks_for(end) - len(sequence.blocks))
        for kind in self.others:
            kind.reserve_draft(sequence)
        return chunk._replace(end=end)

    def release_draft(self, sequence: Sequence) -> None:
        sequence.draft = []
        _trim(self.blocks, sequence.blocks, blocks_for(len(sequence.tokens)))
        for kind in self.others:
            kind.release_draft(sequence)

    def commit(self, chunk: Chunk) -> None:
        """The chunk's tokens are in the model's state."""
        sequence = chunk.sequence
        sequence.computed = chunk.end
        for block in _finished_blocks(chunk):
            self.blocks.publish(sequence.blocks[block], sequence.key(block))
        for kind in self.others:
            kind.commit(chunk)

    def release(self, sequence: Sequence) -> None:
        if self.others:
            self._resume_points.note_end(sequence)
            self._refresh(sequence)
        self._give_back(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        """Takes its prefixes out of the cache."""
        self.blocks.withdraw(sequence.keys_so_far())
        for kind in self.others:
            kind.withdraw(sequence)

    def _refresh(self, sequence: Sequence) -> None:
        for position in filter(None, [*sequence.earlier_branches, *sorted(sequence.checkpoints)]):
            for kind in self.others:
                kind.refresh(sequence, position)

    def _give_back(self, sequence: Sequence) -> None:
        for kind in self.others:
            kind.release(sequence)
        self.blocks.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
