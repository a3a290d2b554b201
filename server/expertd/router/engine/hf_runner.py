"""Runs a step through the transformers backend, one sequence after another."""

import itertools

from expertd.models.hf.model import TransformersModel
from expertd.models.moe import Experts
from expertd.router.engine.hf_caches import TransformersCaches
from expertd.router.engine.routed_experts import RouteRecorder
from expertd.router.engine.sequence import Chunk
from expertd.router.engine.step import ChunkInput, ChunkOutput, PreparedStep, Runner, read_outputs
from expertd.router.sampling.sampler import Sampler


class TransformersRunner(Runner):
    def __init__(self, model: TransformersModel, caches: TransformersCaches, max_batch_tokens: int) -> None:
        self._model, self._caches, self._max_batch_tokens = model, caches, max_batch_tokens
        self._sampler = Sampler(model.kernels)

    def prepare(self, chunks: list[Chunk]) -> PreparedStep:
        prepared = [(chunk, ChunkInput.of(chunk, 0)) for chunk in chunks]
        return lambda experts, _: [self._execute(*one, experts) for one in prepared]

    def _execute(self, chunk: Chunk, wanted: ChunkInput, experts: Experts) -> ChunkOutput:
        """A snapshot can be taken only between passes, so the chunk is cut at its sequence's checkpoints."""
        model, (sequence, start, end) = self._model, chunk
        cache = self._caches.take(sequence)
        for lost in range(cache.length, start, self._max_batch_tokens):  # in a step that failed
            model.forward(
                sequence.tokens[lost : min(lost + self._max_batch_tokens, start)], cache, 0, experts
            )

        first = wanted.scored_rows.start if wanted.scored_rows else wanted.rows[-1]  # that needs logits
        recorder = RouteRecorder(model.kernels) if wanted.wants_routes else None
        record = recorder.record if recorder else None
        cuts = sorted(position for position in sequence.checkpoints if start < position < end)
        parts = []
        for left, right in itertools.pairwise([start, *cuts, end]):
            rows = right - max(left, start + first)
            part = model.forward(sequence.tokens[left:right], cache, rows, experts, record)
            if rows > 0:
                parts.append(part)
            self._caches.offer(sequence, cache)
        self._caches.put(sequence, cache)

        logits = model.kernels.concatenate(parts)
        (output,) = read_outputs(
            [wanted], lambda rows: logits[rows[0] - first : rows[-1] + 1 - first], self._sampler, recorder
        )
        return output
