"""Measures what drafted rows, and the MTP head's passes, add to a decode step's time."""

import itertools
from collections import defaultdict, deque
from statistics import median_low
from typing import NamedTuple

_BASELINE_STEPS = 32  # a step without drafts is timed at least so often
_FEWEST_TIMINGS, _KEPT_TIMINGS = 2, 7
_LIFETIME = 1024  # of a timing, in steps. A size that has lost is then tried again.
# Beyond those measured, a drafted row costs this share of a sequence's own. It is low, so they get tried.
_ASSUMED_COST = 0.1
_ASSUMED_PASS_COST = 0.1  # of the MTP head


class _Timing(NamedTuple):
    step: int
    drafted: int
    cost: float


class StepCosts:
    """A cost is a step's time over that of a recent one with the same batch and no drafts.

    So costs outlast changes of context length and of load. They are kept for each power of two of the batch
    size and of the drafted rows.
    """

    def __init__(self) -> None:
        self._step = self._baseline_step = self._sequences = 0
        self._plain_seconds = deque[float](maxlen=3)
        self._timings = defaultdict[int, dict[int, deque[_Timing]]](dict)
        self._pass_costs = defaultdict[int, deque[float]](lambda: deque(maxlen=_KEPT_TIMINGS))

    def baseline(self, sequences: int) -> float | None:
        """The seconds of a step without drafts, or None if one must be timed first."""
        is_known = sequences == self._sequences and self._step - self._baseline_step < _BASELINE_STEPS
        return median_low(self._plain_seconds) if is_known and self._plain_seconds else None

    def note(self, sequences: int, drafted: int, seconds: float) -> None:
        if sequences != self._sequences:
            self._sequences = sequences
            self._plain_seconds.clear()
        if not drafted:
            self._plain_seconds.append(seconds)
            self._baseline_step = self._step
        elif baseline := self.baseline(sequences):
            by_rows = self._timings[sequences.bit_length()]
            timings = by_rows.setdefault(drafted.bit_length(), deque(maxlen=_KEPT_TIMINGS))
            timings.append(_Timing(self._step, drafted, max(seconds / baseline, 1)))
        self._step += 1

    def note_pass(self, sequences: int, seconds: float) -> None:
        if baseline := self.baseline(sequences):
            self._pass_costs[sequences.bit_length()].append(seconds / baseline)

    def pass_cost(self, sequences: int) -> float:
        """What one pass of the MTP head adds."""
        costs = self._pass_costs[sequences.bit_length()]
        return median_low(costs) if len(costs) >= _FEWEST_TIMINGS else _ASSUMED_PASS_COST

    def curve(self, sequences: int, most: int) -> list[float]:
        """The cost of each number of drafted rows from 0 to `most`, on lines between the measured ones."""
        points, costs = self._points(sequences), [1.0]
        for (left, low), (right, high) in itertools.pairwise(points):
            slope = (high - low) / (right - left)
            costs += (low + slope * (rows - left) for rows in range(left + 1, min(right, most) + 1))
        last, cost = points[-1]
        return costs + [cost + _ASSUMED_COST * more / sequences for more in range(1, most - last + 1)]

    def _points(self, sequences: int) -> list[tuple[int, float]]:
        """More rows never take less time, so a point above a later one is noise, and is lowered to it."""
        points: list[tuple[int, float]] = []
        for _, timings in sorted(self._timings[sequences.bit_length()].items(), reverse=True):
            recent = [(one.cost, one.drafted) for one in timings if self._step - one.step < _LIFETIME]
            if len(recent) >= _FEWEST_TIMINGS:
                cost, drafted = median_low(recent)
                points.append((drafted, min(cost, points[-1][1]) if points else cost))
        return [(0, 1.0), *reversed(points)]
