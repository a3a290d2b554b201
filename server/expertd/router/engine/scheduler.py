"""Chooses each step's tokens, so that requests share the batch fairly. It holds no tensor."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from operator import attrgetter

from expertd.models.state import blocks_for
from expertd.router.engine.sequence import Chunk, Sequence
from expertd.router.engine.state_manager import StateManager
from expertd_kernels import BLOCK_TOKENS

# So many short prompts may pass one that only they keep waiting for memory. Then all wait until it fits.
_MAX_OVERTAKES = 64
# The prefix cache may leave this much of a prompt to be computed again.
_UNCACHED_TAIL = 2 * BLOCK_TOKENS


class Scheduler:
    """A group is one request's sequences. Groups take turns, however many sequences each has.

    When places or state run out, the group with the most running gives up its youngest, which starts again.
    """

    def __init__(self, state: StateManager, max_batch_tokens: int, max_running: int) -> None:
        self.state, self.max_batch_tokens = state, max_batch_tokens
        self.running: list[Sequence] = []  # the oldest first
        self.waiting: set[Sequence] = set()
        self.preemptions = 0
        self._max_running = min(max_running, max_batch_tokens)
        self._queues: dict[Hashable, dict[Sequence, None]] = {}  # who is waiting, by group; both in order
        self._places = Counter[Hashable]()  # how many of each group are running
        self._overtakes: int | None = None  # None unless the next in turn is waiting for memory or a place
        self._elders: list[Sequence] = []  # those that were running when that wait began
        self._turns = itertools.count(1)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        self._queues.setdefault(sequence.group, {})[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self._dequeue(sequence)
            return
        self.running.remove(sequence)
        self._places[sequence.group] -= 1
        if not self._places[sequence.group]:
            del self._places[sequence.group]
        self.state.release(sequence)

    def schedule(self, short: int | None = None, *, keep_short: bool = False) -> list[Chunk]:
        """A step has about `short` tokens if a longer one would hold back another request's next token."""
        may_admit = self._grow_running()
        decoding = [one for one in self.running if one.pending == 1]
        size = self.max_batch_tokens
        if short and (keep_short or self._is_contended(short)):
            size = min(size, short)
        groups = len({one.group for one in decoding})
        room = max(size - len(decoding), min((size + 1) // 2, self.max_batch_tokens - groups))
        prompts = self._share_prompts(room, may_admit)
        decoding = [one for one in decoding if one not in self.waiting and one not in prompts]
        return self._plan(Counter(_in_turns(decoding, max(size - prompts.total(), groups))) + prompts)

    def schedule_decode(self, short: int | None = None) -> list[Chunk]:
        """What `schedule` would give, if that is one token of each running sequence. Otherwise nothing.

        It admits and preempts nobody, so it is safe while the last step may still have to be repeated.
        """
        if self._queues:
            is_full = len(self.running) == self._max_running
            if not is_full or self._victim_for(self._next_in_turn(self._queues)):
                return []
        if short and len(self.running) > max(short, len(self._places)) and self._is_contended(short):
            return []
        if not all(one.pending == 1 and self.state.grow(one) for one in self.running):
            return []
        return self._plan(Counter(self.running))

    def _plan(self, counts: Counter[Sequence]) -> list[Chunk]:
        for sequence in counts:
            sequence.last_turn = next(self._turns)
        chunks = [Chunk(one, one.computed, one.computed + count) for one, count in counts.items()]
        self.state.plan(chunks)
        return chunks

    def _is_contended(self, short: int) -> bool:
        """Whether one of several requests is decoding, or would be after a few short steps."""
        if len(self._places.keys() | self._queues.keys()) < 2:
            return False
        return any(self._remaining(one) <= 4 * short for one in (*self.running, *self._heads()))

    def _share_prompts(self, room: int, may_admit: bool) -> Counter[Sequence]:
        """Some prompts pass the first in line, but leave it a quarter of the room."""
        counts = Counter[Sequence]()

        def take(sequence: Sequence, limit: int) -> None:
            if (more := min(sequence.pending - counts[sequence], limit - counts.total())) > 0:
                counts[sequence] += more

        started = [one for one in self.running if one.pending > 1]
        passing_room = room - max(room // 4, 1)
        for sequence in self._passing(started):
            if counts.total() >= passing_room:
                break
            if sequence not in self.waiting or (may_admit and self._admit_early(sequence, counts)):
                take(sequence, passing_room)
        for sequence in started:
            if sequence not in self.waiting:
                take(sequence, room)
        while may_admit and counts.total() < room and (admitted := self._admit_next(counts)):
            take(admitted, room)
        for sequence in list(counts):
            take(sequence, room)
        return counts

    def _passing(self, started: list[Sequence]) -> list[Sequence]:
        """Those at most half as long, and those of a group with far fewer running; the shortest first.

        A like prompt stays behind, since it may find its start in the cache then.
        """
        if not (started or self._queues):
            return []
        first = started[0] if started else self._next_in_turn(self._queues)
        others = (one for one in (*started, *self._heads()) if one.group != first.group)
        half, fewer = self._remaining(first) // 2, self._places[first.group] - 2
        passing = (one for one in others if self._remaining(one) <= half or self._places[one.group] <= fewer)
        return sorted(passing, key=self._remaining)

    def _admit_early(self, sequence: Sequence, counts: Counter[Sequence]) -> bool:
        if self._overtakes is None:
            return self._admit(sequence, counts)
        if sequence.group in self._places:
            return False
        if self._is_kept_out_by_elders():
            return self._admit(sequence, counts)
        if is_admitted := self._overtakes < _MAX_OVERTAKES and self._admit(sequence, counts):
            self._overtakes += 1
        return is_admitted

    def _is_kept_out_by_elders(self) -> bool:
        """Holding others back would then gain the next in turn nothing."""
        needed = blocks_for(len(self._next_in_turn(self._queues).tokens))
        return needed + sum(len(one.blocks) for one in self._elders) > self.state.blocks.count

    def _admit_next(self, counts: Counter[Sequence]) -> Sequence | None:
        """A choice waits while its prompt is being computed for another, and then finds it in the cache."""
        busy = {id(one.request.prompt) for one, count in counts.items() if count > _UNCACHED_TAIL}
        groups = [one.group for one in self._heads() if id(one.request.prompt) not in busy]
        if not groups:
            return None
        if self._admit(sequence := self._next_in_turn(groups), counts):
            self._overtakes, self._elders = None, []
            return sequence
        if self._overtakes is None:
            self._overtakes, self._elders = 0, self.running.copy()
        return None

    def _admit(self, sequence: Sequence, counts: Counter[Sequence]) -> bool:
        while len(self.running) == self._max_running or not self.state.admit(sequence):
            if not (victim := self._victim_for(sequence)):
                return False
            self._preempt(victim)
            del counts[victim]
        self._dequeue(sequence)
        if sequence.group in self._queues:
            self._queues[sequence.group] = self._queues.pop(sequence.group)
        self.running.append(sequence)
        self._places[sequence.group] += 1
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, len(sequence.request.prompt))
        return True

    def _grow_running(self) -> bool:
        """Gives each running sequence room for its next chunk. False if that preempted any."""
        before = len(self.running)
        for sequence in list(self.running):
            while sequence not in self.waiting and not self.state.grow(sequence):
                self._preempt(victim := self._youngest_of_largest())
                self._queues = {victim.group: self._queues[victim.group]} | self._queues
        return len(self.running) == before

    def _victim_for(self, sequence: Sequence) -> Sequence | None:
        is_unfair = max(self._places.values(), default=0) >= self._places[sequence.group] + 2
        return self._youngest_of_largest() if is_unfair else None

    def _youngest_of_largest(self) -> Sequence:
        return max(reversed(self.running), key=lambda one: self._places[one.group])

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.add(sequence)
        self._queues[sequence.group] = {sequence: None} | self._queues.get(sequence.group, {})
        sequence.uncached = None
        self.preemptions += 1

    def _dequeue(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        del self._queues[sequence.group][sequence]
        if not self._queues[sequence.group]:
            del self._queues[sequence.group]
        if not self._queues:
            self._overtakes, self._elders = None, []

    def _heads(self) -> list[Sequence]:
        return [next(iter(queue)) for queue in self._queues.values()]

    def _next_in_turn(self, groups: Iterable[Hashable]) -> Sequence:
        return next(iter(self._queues[min(groups, key=self._places.__getitem__)]))

    def _remaining(self, sequence: Sequence) -> int:
        """Tokens to compute before it gives one. The cache is asked about a waiting sequence only once."""
        if sequence not in self.waiting:
            return sequence.pending
        if sequence.uncached is None:
            sequence.uncached = len(sequence.tokens) - self.state.cached_prefix(sequence)
        return sequence.uncached


def _in_turns(decoding: list[Sequence], room: int) -> list[Sequence]:
    """One of each group, then another of each, and so on. In a group, the longest wait goes first."""
    if len(decoding) <= room:
        return decoding
    seen, rounds = Counter[Hashable](), dict[Sequence, int]()
    for sequence in sorted(decoding, key=attrgetter("last_turn")):
        seen[sequence.group] += 1
        rounds[sequence] = seen[sequence.group]
    return sorted(rounds, key=rounds.__getitem__)[:room]
