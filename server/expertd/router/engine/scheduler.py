"""Chooses each step's tokens. It holds no tensor, and does not tell prefill from decode."""

from expertd.router.engine.sequence import Chunk, Sequence
from expertd.router.engine.state_manager import StateManager


class Scheduler:
    """First come, first served. When state runs out, the youngest gives up its own and starts again."""

    def __init__(self, state: StateManager, max_batch_tokens: int, max_running: int) -> None:
        self.state = state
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
            self.state.release(sequence)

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
        self.state.plan(chunks)
        return chunks

    def schedule_decode(self) -> list[Chunk]:
        """What `schedule` would give, if that is one token of each running sequence. Otherwise nothing.

        It admits and preempts nobody, so it is safe while the last step may still have to be repeated.
        """
        may_admit = self.waiting and len(self.running) < self._max_running
        if may_admit or not all(one.pending == 1 and self.state.grow(one) for one in self.running):
            return []
        chunks = [Chunk(sequence, sequence.computed, sequence.computed + 1) for sequence in self.running]
        self.state.plan(chunks)
        return chunks

    def _grow_running(self) -> bool:
        """Gives each running sequence room for its next chunk. False if that preempted any."""
        before, index = len(self.running), 0
        while index < len(self.running):
            if self.state.grow(self.running[index]):
                index += 1
            else:
                self._preempt(self.running[-1])
        return len(self.running) == before

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting = {sequence: None} | self.waiting
        self.preemptions += 1

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self._max_running:
            return False
        sequence = next(iter(self.waiting))
        if not self.state.admit(sequence):
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, len(sequence.request.prompt))
        return True
