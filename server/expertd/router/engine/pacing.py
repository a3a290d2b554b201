"""Keeps steps short while requests compete, and breaks off a long one when another request arrives."""

import math
import time
from collections.abc import Callable

from expertd.models.moe import Experts, Pending
from expertd_kernels import Array

TARGET_SECONDS = 0.4
_FEWEST_TOKENS = 16
# Steps stay short for so long after an interruption, which bounds the share of the work that is lost.
_COOLDOWN_SECONDS = 10.0


class Pace:
    """Learns from the steps so far how many tokens take `TARGET_SECONDS`.

    Where even the fewest take longer, as when experts come from a disk, a step may take twice their time.
    """

    def __init__(self, max_batch_tokens: int) -> None:
        self._most = max(max_batch_tokens, _FEWEST_TOKENS)
        self.tokens = 2 * _FEWEST_TOKENS
        self._least_seconds = 0.0
        self._interrupted_at = -math.inf

    @property
    def was_interrupted(self) -> bool:
        return time.monotonic() - self._interrupted_at < _COOLDOWN_SECONDS

    def note_interruption(self) -> None:
        self._interrupted_at = time.monotonic()

    def note_step(self, tokens: int, seconds: float) -> None:
        if tokens >= _FEWEST_TOKENS:
            is_smallest = self.tokens == _FEWEST_TOKENS and tokens < 2 * _FEWEST_TOKENS
            self._least_seconds = seconds if is_smallest else min(seconds, self._least_seconds)
        target = max(TARGET_SECONDS, 2 * self._least_seconds)
        fitting = int(tokens * target / seconds)
        if seconds > target or fitting > self.tokens:  # a small step's fixed costs say little of a large one
            self.tokens = min(max(fitting, _FEWEST_TOKENS), self._most)


class StepInterrupted(Exception):
    """Nothing of the step counts."""


class InterruptibleExperts:
    """Raises StepInterrupted between two layers, if someone is waiting and the step's end is far off."""

    def __init__(self, experts: Experts, layers: int, is_awaited: Callable[[], bool]) -> None:
        self._experts, self._layers, self._is_awaited = experts, layers, is_awaited
        self._began = time.monotonic()

    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> Pending:
        if layer and self._is_awaited():
            seconds_left = (time.monotonic() - self._began) / layer * (self._layers - layer)
            if seconds_left > 1.5 * TARGET_SECONDS:
                raise StepInterrupted
        return self._experts.submit(layer, x, ids, weights)
