"""From logits to a step's results: sampled tokens, and log-probabilities."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from expertd.router.engine.scheduler import Chunk
from expertd.router.engine.sequence import Route, Score, Sequence
from expertd.router.sampling.constraint import GrammarError
from expertd_kernels import Array, Kernels
from expertd_kernels.weights import Host

# Logits for a whole prompt would take far more memory than the rest of a step.
_SCORED_ROWS = 96


@dataclass
class ChunkOutput:
    prompt_scores: list[Score] = field(default_factory=list)
    token: int | None = None
    score: Score | None = None
    prompt_routes: list[Route] = field(default_factory=list)
    route: Route | None = None
    error: str = ""  # fails this request alone

    @property
    def finite(self) -> bool:
        return self.token != -1 and not any(math.isnan(score.logprob) for score in self.prompt_scores)


class Sampler:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def score_prompt(self, chunk: Chunk, logits_at: Callable[[int, int], Array]) -> list[Score]:
        """`logits_at` takes a range of the sequence's positions."""
        sequence, scores = chunk.sequence, []
        stop = min(chunk.end, sequence.unscored.stop)
        for begin in range(sequence.unscored.start, stop, _SCORED_ROWS):
            end = min(begin + _SCORED_ROWS, stop)
            logits = logits_at(begin, end)
            scores += self._score(
                logits, sequence.tokens[begin + 1 : end + 1], sequence.request.logprobs or 0
            )
        return scores

    def sample(self, logits: Array, chunks: list[Chunk], results: list[ChunkOutput]) -> None:
        """Tokens are drawn from the steered logits, and scored by the model's own."""
        steered = self._steered(logits, chunks, results)
        tokens = self._kernels.sample(steered, [chunk.sequence.sampling() for chunk in chunks])
        for result, token in zip(results, tokens, strict=True):
            result.token = token
        counts = {row: c.sequence.request.logprobs for row, c in enumerate(chunks) if tokens[row] >= 0}
        if wanted := {row: count for row, count in counts.items() if count is not None}:
            scores = self._score(
                logits[self._rows(wanted)],
                [tokens[row] for row in wanted],
                max(wanted.values()),
            )
            for (row, count), score in zip(wanted.items(), scores, strict=True):
                results[row].score = Score(
                    score.logprob, score.top_tokens[:count], score.top_logprobs[:count]
                )

    def _steered(self, logits: Array, chunks: list[Chunk], results: list[ChunkOutput]) -> Array:
        """A copy with penalties and grammars applied, if any row has them. Only those rows visit the host."""
        rows = [row for row, (s, _, _) in enumerate(chunks) if s.request.penalties or s.constraint]
        if not rows:
            return logits
        on_host = self._kernels.download(logits[self._rows(rows)])
        for row, values in zip(rows, on_host, strict=True):
            try:
                _steer(values, chunks[row].sequence)
            except GrammarError as error:
                results[row].error = str(error)
        steered = logits[self._rows(range(len(chunks)))]
        steered[self._rows(rows)] = self._kernels.upload(on_host)
        return steered

    def _rows(self, rows: Iterable[int]) -> Array:
        return self._kernels.upload(np.array(list(rows), np.int32))

    def _score(self, logits: Array, tokens: list[int], count: int) -> list[Score]:
        columns = self._kernels.score(logits, tokens, count)
        return [Score(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def _steer(logits: Host, sequence: Sequence) -> None:
    if not np.isfinite(logits.max()):  # a mask must not hide that the model has failed
        return
    if penalties := sequence.request.penalties:
        penalties.apply(logits, sequence.tokens, len(sequence.request.prompt))
    if sequence.constraint:
        sequence.constraint.apply(logits, sequence.tokens)
