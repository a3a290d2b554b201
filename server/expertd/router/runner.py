"""Runs one step's chunks through the model."""

import math
from dataclasses import dataclass, field

import numpy as np

from expertd.models.decoder import Decoder
from expertd.models.experts import Experts
from expertd.router.scheduler import Chunk
from expertd.router.sequence import Score
from expertd_kernels import Array, Batch

# Logits for a whole prompt would take far more memory than the rest of a step.
_SCORED_ROWS = 96


@dataclass
class Result:
    prompt_scores: list[Score] = field(default_factory=list)
    token: int | None = None
    score: Score | None = None

    @property
    def finite(self) -> bool:
        return self.token != -1 and not any(math.isnan(score.logprob) for score in self.prompt_scores)


class Runner:
    def __init__(self, decoder: Decoder, experts: Experts, blocks: int) -> None:
        self._decoder, self._experts, self._kernels = decoder, experts, decoder.kernels
        self._caches = decoder.new_caches(blocks)

    def run(self, chunks: list[Chunk]) -> list[Result]:
        starts = np.cumsum([0, *(chunk.end - chunk.start for chunk in chunks)]).tolist()
        tokens = self._ints([token for s, start, end in chunks for token in s.tokens[start:end]])
        try:
            hidden = self._decoder.forward(tokens, self._batch(chunks, starts), self._caches, self._experts)
        finally:
            self._experts.confirm()

        results = [
            Result(self._score_prompt(chunk, hidden, row)) for chunk, row in zip(chunks, starts, strict=False)
        ]
        sampled = [n for n, (s, _, end) in enumerate(chunks) if end == len(s.tokens) and not s.ending]
        if sampled:
            logits = self._decoder.logits(hidden[self._ints([starts[n + 1] - 1 for n in sampled])])
            self._sample(logits, [chunks[n] for n in sampled], [results[n] for n in sampled])
        return results

    def _batch(self, chunks: list[Chunk], starts: list[int]) -> Batch:
        blocks = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
        for row, chunk in zip(blocks, chunks, strict=True):
            row[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
        positions = np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks])
        cos, sin = self._decoder.spec.rope.at(positions)
        lengths, upload = [chunk.end for chunk in chunks], self._kernels.upload
        return Batch(self._ints(starts), self._ints(lengths), upload(blocks), upload(cos), upload(sin))

    def _score_prompt(self, chunk: Chunk, hidden: Array, first_row: int) -> list[Score]:
        sequence, scores = chunk.sequence, []
        shift, stop = first_row - chunk.start, min(chunk.end, sequence.unscored.stop)
        for begin in range(sequence.unscored.start, stop, _SCORED_ROWS):
            end = min(begin + _SCORED_ROWS, stop)
            logits = self._decoder.logits(hidden[begin + shift : end + shift])
            scores += self._score(
                logits, sequence.tokens[begin + 1 : end + 1], sequence.request.logprobs or 0
            )
        return scores

    def _sample(self, logits: Array, chunks: list[Chunk], results: list[Result]) -> None:
        tokens = self._kernels.sample(logits, [chunk.sequence.sampling() for chunk in chunks])
        for result, token in zip(results, tokens, strict=True):
            result.token = token
        counts = {row: c.sequence.request.logprobs for row, c in enumerate(chunks) if tokens[row] >= 0}
        if wanted := {row: count for row, count in counts.items() if count is not None}:
            scores = self._score(
                logits[self._ints(list(wanted))], [tokens[row] for row in wanted], max(wanted.values())
            )
            for (row, count), score in zip(wanted.items(), scores, strict=True):
                results[row].score = Score(
                    score.logprob, score.top_tokens[:count], score.top_logprobs[:count]
                )

    def _score(self, logits: Array, tokens: list[int], count: int) -> list[Score]:
        columns = self._kernels.score(logits, tokens, count)
        return [Score(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]

    def _ints(self, values: list[int]) -> Array:
        return self._kernels.upload(np.array(values, np.int32))
