"""Decides how much of each draft a step verifies."""

import itertools
from typing import Protocol

from expertd.router.speculation.step_costs import StepCosts

_LEAST_GAIN = 1.05  # a smaller one may be an error of the estimates
_SEARCH_SHARE = 0.01  # of the time may go to drafts that are not verified
_LONGEST_PAUSE = 32  # steps


class DraftPolicy(Protocol):
    def wants_drafts(self, sequences: int) -> bool:
        return True

    def lengths(self, chances: list[list[float]], rows: int) -> list[int]:
        """Takes each sequence's chances that its draft's tokens are accepted. The sum is at most `rows`."""

    def note_unused_drafts(self, sequences: int, seconds: float) -> None:
        """Drafting took so long, and nothing of it was chosen."""
        return

    def note_step(self, sequences: int, drafted: int, seconds: float) -> None:
        return


class MeasuredPolicy(DraftPolicy):
    """Maximises the step's expected tokens a second."""

    def __init__(self) -> None:
        self._costs = StepCosts()
        self._pause = 0

    def wants_drafts(self, sequences: int) -> bool:
        return not self._pause and self._costs.baseline(sequences) is not None

    def lengths(self, chances: list[list[float]], rows: int) -> list[int]:
        sequences, lengths = len(chances), [0] * len(chances)
        best = sorted(((chance, n) for n, own in enumerate(chances) for chance in own), reverse=True)[:rows]
        if not best:
            return lengths
        tokens = itertools.accumulate((chance for chance, _ in best), initial=sequences)
        rates = [
            some / cost for some, cost in zip(tokens, self._costs.curve(sequences, len(best)), strict=True)
        ]
        if max(rates) >= _LEAST_GAIN * sequences:
            for _, n in best[: rates.index(max(rates))]:
                lengths[n] += 1
        return lengths

    def note_unused_drafts(self, sequences: int, seconds: float) -> None:
        if baseline := self._costs.baseline(sequences):
            self._pause = 1 + min(int(seconds / (_SEARCH_SHARE * baseline)), _LONGEST_PAUSE)

    def note_step(self, sequences: int, drafted: int, seconds: float) -> None:
        self._pause = max(self._pause - 1, 0)
        self._costs.note(sequences, drafted, seconds)
