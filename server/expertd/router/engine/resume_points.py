"""Guesses the positions from which later requests will resume. Bounded state is kept at only a few."""

from collections import OrderedDict
from enum import Enum, auto
from typing import NamedTuple

from expertd.router.engine.sequence import Sequence
from expertd_kernels import BLOCK_TOKENS

# A template may end a prompt with a few tokens, such as an opening of reasoning, that the next turn lacks.
_PROMPT_MARGIN = 16
# A stop string, a cancellation or trimmed spaces may take a few tokens from the end of an answer.
END_MARGIN = 8
_WORTH_A_CHECKPOINT = 48  # tokens
_REMEMBERED = 8192


def block_start(position: int) -> int:
    return max(position - position % BLOCK_TOKENS, 0)


class _Point(Enum):
    END = auto()  # of an answer
    BRANCH = auto()  # where prompts have parted, or may part after many turns


class ResumePlan(NamedTuple):
    checkpoints: set[int]  # where the sequence leaves its state
    branches: set[int]  # those of them that may be needed long after it
    earlier: list[int]  # the branches of other requests that it keeps from being evicted


class ResumePoints:
    """A tool loop extends its history whole, and the turn after it drops all the loop's reasoning.

    A request that does not go on from an answer's end may start such a loop, so its checkpoint is a branch.
    """

    def __init__(self) -> None:
        self._points: OrderedDict[bytes, _Point] = OrderedDict()

    def plan(self, sequence: Sequence, shared: int) -> ResumePlan:
        """It resumes at `computed`, and its first `shared` tokens have been seen before."""
        start = sequence.computed
        own = max(block_start(len(sequence.request.prompt) - _PROMPT_MARGIN), start)
        branches = {shared} if shared - start >= _WORTH_A_CHECKPOINT else set()
        positions = range(BLOCK_TOKENS, start + 1, BLOCK_TOKENS)
        earlier = [one for one in positions if self._points.get(sequence.key_at(one)) is _Point.BRANCH]
        if start and self._points.get(sequence.key_at(start)) is _Point.END:
            return ResumePlan(branches | {own}, branches, earlier[:1] + earlier[-2:])
        branches |= {own} - {0}
        return ResumePlan(branches, branches, earlier[:1])  # the first is likely to end a system prompt

    def note_branches(self, sequence: Sequence, positions: set[int]) -> None:
        for position in positions:
            self._note(sequence.key_at(position), _Point.BRANCH)

    def note_end(self, sequence: Sequence) -> None:
        for position in {block_start(sequence.computed), block_start(sequence.computed - END_MARGIN)}:
            if position and sequence.key_at(position) not in self._points:
                self._note(sequence.key_at(position), _Point.END)

    def _note(self, key: bytes, point: _Point) -> None:
        self._points[key] = point
        self._points.move_to_end(key)
        if len(self._points) > _REMEMBERED:
            self._points.popitem(last=False)
