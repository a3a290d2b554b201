"""Follows one generation through its grammar, to say which tokens may come next."""

from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from expertd.runtime.errors import ExpertdError
from expertd_kernels.weights import Host

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Gives a matcher at the grammar's start, which generations share and so only copy; or a GrammarError.
Grammar: TypeAlias = "Future[LLMatcher]"
_MAX_MESSAGE = 300


class GrammarError(ExpertdError):
    """It concerns only the generations that have this grammar."""

    def __init__(self, what: str, why: str) -> None:
        """llguidance goes on to quote the grammar, so only the first line of `why` is kept."""
        first_line = why.strip().partition("\n")[0]
        super().__init__(f"{what}: {first_line[:_MAX_MESSAGE]}")


class Constraint:
    """Its state follows from the tokens alone, so a step may be repeated and a generation resumed."""

    def __init__(self, grammar: Grammar, prompt_length: int) -> None:
        self._grammar, self._prompt_length, self._consumed = grammar, prompt_length, prompt_length
        self._matcher: LLMatcher | None = None  # none while it only waits for a place in the batch

    def apply(self, logits: Host, tokens: list[int]) -> None:
        """Rules out all in `logits[V]` that cannot follow `tokens`. Raises GrammarError."""
        if len(tokens) < self._consumed:  # it followed a draft in a step that was not committed
            self._matcher, self._consumed = None, self._prompt_length
        matcher = self._matcher = self._matcher or self._grammar.result().deep_copy()
        if len(tokens) > self._consumed:
            matcher.consume_tokens(tokens[self._consumed :])
            self._consumed = len(tokens)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        # The count also rules out the ids that only pad the model's vocabulary.
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        if matcher.is_error() or not allowed.any():
            raise GrammarError("the grammar failed", matcher.get_error() or "it allows no token of the model")
        logits[allowed == 0] = -np.inf
