"""Runs one step's chunks through a model borrowed from transformers, one sequence after another."""

from weakref import WeakKeyDictionary

from expertd.models.hf.model import SequenceCache, TransformersModel
from expertd.router.engine.routed_experts import RouteRecorder
from expertd.router.engine.scheduler import Chunk
from expertd.router.engine.sequence import Sequence
from expertd.router.sampling.sampler import ChunkOutput, Sampler
from expertd.weights.experts import Experts


class TransformersRunner:
    """The scheduler's blocks only count tokens here. Each sequence has a cache of transformers' own."""

    def __init__(self, model: TransformersModel, experts: Experts, max_batch_tokens: int) -> None:
        self._model, self._experts, self._max_batch_tokens = model, experts, max_batch_tokens
        self._sampler = Sampler(model.kernels)
        self._caches: WeakKeyDictionary[Sequence, SequenceCache] = (
            WeakKeyDictionary()
        )  # gone with their sequences

    def run(self, chunks: list[Chunk]) -> list[ChunkOutput]:
        for preempted in [sequence for sequence in self._caches if not sequence.computed]:
            del self._caches[preempted]
        return [self._run(chunk) for chunk in chunks]

    def _run(self, chunk: Chunk) -> ChunkOutput:
        sequence, start, end = chunk
        first = min(sequence.unscored.start, end - 1) if sequence.unscored else end - 1
        routes = RouteRecorder(self._model.kernels) if sequence.wants_routes else None
        note = routes.note if routes else None
        try:
            cache = self._take_cache(sequence, start)
            logits = self._model.forward(sequence.tokens[start:end], cache, end - first, note)
        finally:
            self._experts.confirm()
        self._caches[sequence] = cache

        result = ChunkOutput(self._sampler.score_prompt(chunk, lambda a, b: logits[a - first : b - first]))
        if end == len(sequence.tokens) and not sequence.ending:
            self._sampler.sample(logits[-1:], [chunk], [result])
        if routes:
            routes.fill(result, chunk, 0)
        return result

    def _take_cache(self, sequence: Sequence, length: int) -> SequenceCache:
        """A recurrent state cannot be wound back, so after a step that failed it is computed again."""
        cache = self._caches.pop(sequence, None)
        if cache is None or cache.length != length:
            cache = SequenceCache()
            for start in range(0, length, self._max_batch_tokens):
                self._model.forward(
                    sequence.tokens[start : min(start + self._max_batch_tokens, length)], cache, 0
                )
        return cache
