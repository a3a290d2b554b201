"""A request's biases and penalties, applied to one row of logits on the host."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from expertd_kernels.weights import Host

_LARGEST = float(np.finfo(np.float32).max) / 4  # so that the difference of two logits is finite too


@dataclass(frozen=True)
class Penalties:
    """The logits processors of a request, which apply in this order."""

    bias: Mapping[int, float] = field(default_factory=dict)
    repetition: float = 1.0  # divides a positive logit and multiplies a negative one, if its token is there
    frequency: float = 0.0  # for each time that a token was generated
    presence: float = 0.0  # if it was generated at all
    min_tokens: int = 0  # to generate before any of the end tokens
    end_tokens: frozenset[int] = frozenset()

    def apply(self, logits: Host, tokens: list[int], prompt_length: int) -> None:
        """Changes `logits[V]` in place. `tokens` are the prompt's, then those generated."""
        if self.bias:
            logits[list(self.bias)] += np.array(list(self.bias.values()), np.float32)
        if self.repetition != 1:
            seen = np.array(tokens)
            values = logits[seen].astype(np.float64)
            with np.errstate(over="ignore"):
                values = np.where(values < 0, values * self.repetition, values / self.repetition)
            logits[seen] = values.clip(-_LARGEST, _LARGEST)
        if self.frequency or self.presence:
            generated, counts = np.unique(np.array(tokens[prompt_length:], np.int64), return_counts=True)
            logits[generated] -= self.frequency * counts + self.presence
        if len(tokens) - prompt_length < self.min_tokens:
            logits[list(self.end_tokens)] = -_LARGEST
