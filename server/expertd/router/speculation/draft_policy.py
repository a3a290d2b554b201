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

    def passes(self, options: list[list[list[float]]], rows: int) -> int:
        """How many the MTP head should run. `options` has the chances to expect with each number, from 0."""
        return len(options) - 1

    def note_pass(self, sequences: int, seconds: float) -> None:
        return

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
        self._trial_budget = 0.0  # in steps' time, for passes that are run only to be measured

    def wants_drafts(self, sequences: int) -> bool:
        return not self._pause and self._costs.baseline(sequences) is not None

    def lengths(self, chances: list[list[float]], rows: int) -> list[int]:
        sequences, lengths = len(chances), [0] * len(chances)
        best = sorted(((chance, n) for n, own in enumerate(chances) for chance in own), reverse=True)[:rows]
        if not best:
            return lengths
        rates = self._rates(sequences, [chance for chance, _ in best])
        if max(rates) >= _LEAST_GAIN * sequences:
            for _, n in best[: rates.index(max(rates))]:
                lengths[n] += 1
        return lengths

    def passes(self, options: list[list[list[float]]], rows: int) -> int:
        """Now and then it takes one more than the best, or a head that has lost would get no new trial."""
        sequences = len(options[0])
        cost, rates = self._costs.pass_cost(sequences), []
        for passes, chances in enumerate(options):
            best = sorted(itertools.chain(*chances), reverse=True)[:rows]
            rates.append(max(self._rates(sequences, best, passes * cost)))
        passes = rates.index(max(rates)) if max(rates) >= _LEAST_GAIN * rates[0] else 0
        if passes + 1 < len(options) and self._trial_budget >= cost:
            self._trial_budget = 0
            return passes + 1
        return passes

    def note_pass(self, sequences: int, seconds: float) -> None:
        self._costs.note_pass(sequences, seconds)

    def note_unused_drafts(self, sequences: int, seconds: float) -> None:
        if baseline := self._costs.baseline(sequences):
            self._pause = 1 + min(int(seconds / (_SEARCH_SHARE * baseline)), _LONGEST_PAUSE)

    def note_step(self, sequences: int, drafted: int, seconds: float) -> None:
        self._pause = max(self._pause - 1, 0)
        self._trial_budget += _SEARCH_SHARE
        self._costs.note(sequences, drafted, seconds)

    def _rates(self, sequences: int, chances: list[float], drafting: float = 0.0) -> list[float]:
        """The expected tokens in a plain step's time, with each number of these rows from 0."""
        tokens = itertools.accumulate(chances, initial=sequences)
        costs = self._costs.curve(sequences, len(chances))
        return [some / (cost + drafting) for some, cost in zip(tokens, costs, strict=True)]
