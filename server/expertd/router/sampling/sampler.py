"""From logits to sampled tokens and log-probabilities."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from expertd.router.sampling.constraint import GrammarError
from expertd_kernels import Array, Host, Kernels, Sampling


class Score(NamedTuple):
    logprob: float
    top_tokens: list[int]
    top_logprobs: list[float]


class SamplingRow(NamedTuple):
    """How to sample from one row of logits."""

    how: Sampling
    logprobs: int | None  # how many of the best to report, if the token is to be scored at all
    # Applies penalties and a grammar to the row on the host, in place. It may raise GrammarError.
    process_logits: Callable[[Host], None] | None


@dataclass(slots=True)
class Sampled:
    token: int  # -1 if the logits are not finite
    score: Score | None = None
    error: str = ""  # fails this request alone

    def accepts(self, drafted: int) -> bool:
        return self.token == drafted and not self.error


class Sampler:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def sample(self, logits: Array, rows: Sequence[SamplingRow], drawn: Sequence[int] = ()) -> list[Sampled]:
        """Tokens are drawn from the processed logits, and scored by the model's own.

        Those that have been `drawn` from the model's own are kept if no row has a processor.
        """
        processed, errors = self._process(logits, rows)
        is_drawn = drawn and processed is logits
        tokens = drawn if is_drawn else self._kernels.sample(processed, [row.how for row in rows])
        sampled = [Sampled(token, error=errors.get(n, "")) for n, token in enumerate(tokens)]
        wanted = {
            n: row.logprobs for n, row in enumerate(rows) if row.logprobs is not None and tokens[n] >= 0
        }
        if wanted:
            scores = self.score(
                logits[self._indices(wanted)], [tokens[n] for n in wanted], max(wanted.values())
            )
            for (n, count), score in zip(wanted.items(), scores, strict=True):
                sampled[n].score = Score(score.logprob, score.top_tokens[:count], score.top_logprobs[:count])
        return sampled

    def verify(
        self, logits: Array, rows: Sequence[Sequence[SamplingRow]], drafts: Sequence[Sequence[int]]
    ) -> list[list[Sampled]]:
        """Samples each sequence's rows in order, up to the first token that is not its draft's.

        A sequence has one row more than its draft has tokens. `logits` has one sequence's after another's.
        """
        starts = list(itertools.accumulate(map(len, rows), initial=0))
        sampled: list[list[Sampled]] = [[] for _ in rows]
        matching, index = list(range(len(rows))), 0
        while matching:
            some = logits[self._indices(starts[n] + index for n in matching)]
            for n, one in zip(matching, self.sample(some, [rows[n][index] for n in matching]), strict=True):
                sampled[n].append(one)
            matching = [
                n for n in matching if index < len(drafts[n]) and sampled[n][-1].accepts(drafts[n][index])
            ]
            index += 1
        return sampled

    def score(self, logits: Array, tokens: Sequence[int], count: int) -> list[Score]:
        columns = self._kernels.score(logits, tokens, count)
        return [Score(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]

    def _process(self, logits: Array, rows: Sequence[SamplingRow]) -> tuple[Array, dict[int, str]]:
        """Works on a copy, if any row has a logits processor. Only those rows visit the host."""
        processors = {n: row.process_logits for n, row in enumerate(rows) if row.process_logits}
        errors: dict[int, str] = {}
        if not processors:
            return logits, errors
        on_host = self._kernels.download(logits[self._indices(processors)])
        for (n, process), values in zip(processors.items(), on_host, strict=True):
            try:
                if np.isfinite(values.max()):  # a mask must not hide that the model has failed
                    process(values)
            except GrammarError as error:
                errors[n] = str(error)
        processed = logits[self._indices(range(len(rows)))]
        processed[self._indices(processors)] = self._kernels.upload(on_host)
        return processed, errors

    def _indices(self, rows: Iterable[int]) -> Array:
        return self._kernels.upload(np.array(list(rows), np.int32))
