"""Measures how often drafts are right, from the tokens that come later. They need not have been verified."""

import itertools
import operator

from expertd.router.speculation.drafter import Draft

_PRIOR_TRIALS = 4  # the weight of a prior, in tokens
_OWN_MEMORY, _SHARED_MEMORY = 64, 512  # about so many of the latest tokens count, for each confidence


class AcceptanceRates:
    """The share of right tokens, for each of a drafter's confidences."""

    def __init__(self, memory: int = _SHARED_MEMORY) -> None:
        self._decay = 1 - 1 / memory
        self._counts: dict[float, tuple[float, float]] = {}

    def note(self, confidence: float, is_right: bool) -> None:
        right, trials = self._counts.get(confidence, (0, 0))
        self._counts[confidence] = self._decay * right + is_right, self._decay * trials + 1

    def estimate(self, confidence: float, prior: float) -> float:
        right, trials = self._counts.get(confidence, (0, 0))
        return (right + _PRIOR_TRIALS * prior) / (trials + _PRIOR_TRIALS)


class Acceptance:
    """One sequence's rates, whose prior is the rates of all sequences."""

    def __init__(self, shared: AcceptanceRates) -> None:
        self._shared, self._own = shared, AcceptanceRates(_OWN_MEMORY)
        self._draft, self._position = Draft([], []), 0

    def assess(self, tokens: list[int], draft: Draft) -> list[float]:
        """Scores the last draft against `tokens`. Gives the chance that each of the new one's is accepted."""
        chances = self.forecast(tokens, draft.confidences)
        self._draft, self._position = draft, len(tokens)
        return chances

    def forecast(self, tokens: list[int], confidences: list[float]) -> list[float]:
        """The same for a draft that is not made yet."""
        self._score(tokens[self._position : self._position + len(self._draft.tokens)])
        self._draft = Draft([], [])
        rates = {
            confidence: self._own.estimate(confidence, self._shared.estimate(confidence, confidence))
            for confidence in set(confidences)
        }
        return list(itertools.accumulate(map(rates.__getitem__, confidences), operator.mul))

    def _score(self, sampled: list[int]) -> None:
        for token, drafted, confidence in zip(sampled, *self._draft, strict=False):
            for rates in (self._own, self._shared):
                rates.note(confidence, token == drafted)
            if token != drafted:
                break
