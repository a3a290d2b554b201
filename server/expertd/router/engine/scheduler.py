"""Chooses each step's tokens. It holds no tensor, and does not tell prefill from decode."""

from typing import NamedTuple

from expertd.router.engine.block_pool import BlockPool
from expertd.router.engine.sequence import Sequence
from expertd_kernels import BLOCK_TOKENS


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


class Scheduler:
    """First come, first served. When blocks run out, the youngest gives up its own and starts again."""

    def __init__(
        self, blocks: BlockPool, max_batch_tokens: int, max_running: int, prefix_caching: bool = True
    ) -> None:
        """`prefix_caching` lets a sequence start from the full blocks of another."""
        self.blocks, self._prefix_caching = blocks, prefix_caching
        self.running: list[Sequence] = []
        self.waiting: dict[Sequence, None] = {}  # in order
        self.preemptions = 0
        self._max_batch_tokens, self._max_running = max_batch_tokens, min(max_running, max_batch_tokens)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self.blocks.release(sequence.blocks)
            sequence.blocks, sequence.computed = [], 0

    def schedule(self) -> list[Chunk]:
        """Only the youngest can be in mid-prompt, so every decoding sequence gets its token first."""
        all_kept = self._grow_running()
        chunks: list[Chunk] = []
        room = self._max_batch_tokens
        while room and (len(chunks) < len(self.running) or (all_kept and self._admit())):
            sequence = self.running[len(chunks)]
            count = min(sequence.pending, room)
            chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
            room -= count
        return chunks

    def commit(self, chunk: Chunk) -> None:
        """The chunk's keys and values are in the cache."""
        sequence = chunk.sequence
        sequence.computed = chunk.end
        if not self._prefix_caching:
            return
        for index in range(chunk.start // BLOCK_TOKENS, chunk.end // BLOCK_TOKENS):
            self.blocks.publish(sequence.blocks[index], sequence.key(index))

    def _grow_running(self) -> bool:
        """Gives each running sequence blocks for all its tokens. False if that preempted any."""
        before, index = len(self.running), 0
        while index < len(self.running):
            sequence = self.running[index]
            more = self.blocks.take([], _blocks_for(sequence) - len(sequence.blocks))
            if more is None:
                self._preempt(self.running[-1])
            else:
                sequence.blocks += more
                index += 1
        return len(self.running) == before

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting = {sequence: None} | self.waiting
        self.preemptions += 1

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self._max_running:
            return False
        sequence = next(iter(self.waiting))
        shared = self.blocks.cached(sequence.reusable_keys())
        blocks = self.blocks.take(shared, _blocks_for(sequence) - len(shared))
        if blocks is None:
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        sequence.blocks, sequence.computed = blocks, len(shared) * BLOCK_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, len(sequence.request.prompt))
        return True


def _blocks_for(sequence: Sequence) -> int:
    return -(-len(sequence.tokens) // BLOCK_TOKENS)
