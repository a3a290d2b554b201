"""Runs a step through the transformers backend, one sequence after another."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from expertd.models.hf.model import SequenceCache, TransformersModel
from expertd.models.moe import Experts
from expertd.router.engine.routed_experts import RouteRecorder
from expertd.router.engine.sequence import Chunk, Sequence
from expertd.router.engine.step import ChunkInput, ChunkOutput, read_outputs
from expertd.router.sampling.sampler import Sampler


class _Prepared(NamedTuple):
    sequence: Sequence  # names its cache
    tokens: list[int]  # from the sequence's first to the chunk's last
    input: ChunkInput


class TransformersRunner:
    """The scheduler's blocks only count tokens here. Each sequence has a cache of transformers' own."""

    def __init__(self, model: TransformersModel, max_batch_tokens: int) -> None:
        self._model, self._max_batch_tokens = model, max_batch_tokens
        self._sampler = Sampler(model.kernels)
        self._caches: WeakKeyDictionary[Sequence, SequenceCache] = WeakKeyDictionary()
        self._uncommitted: WeakKeyDictionary[Sequence, SequenceCache] = WeakKeyDictionary()
        self._prepared: list[_Prepared] = []

    def prepare(self, chunks: list[Chunk]) -> None:
        self._uncommitted.clear()
        for preempted in [sequence for sequence in self._caches if not sequence.computed]:
            del self._caches[preempted]
        self._prepared = [
            _Prepared(chunk.sequence, chunk.sequence.tokens[: chunk.end], ChunkInput.of(chunk, 0))
            for chunk in chunks
        ]

    def execute(self, experts: Experts) -> list[ChunkOutput]:
        prepared, self._prepared = self._prepared, []  # so that a failed request's cache goes with it
        return [self._execute(*one, experts) for one in prepared]

    def commit(self) -> None:
        self._caches.update(self._uncommitted)
        self._uncommitted.clear()

    def _execute(
        self, sequence: Sequence, tokens: list[int], chunk: ChunkInput, experts: Experts
    ) -> ChunkOutput:
        model, count = self._model, len(chunk.rows)
        cache = self._uncommitted[sequence] = self._take_cache(sequence, tokens[:-count], experts)
        first = chunk.scored_rows.start if chunk.scored_rows else count - 1  # the first row that needs logits
        recorder = RouteRecorder(model.kernels) if chunk.wants_routes else None
        logits = model.forward(
            tokens[-count:], cache, count - first, experts, recorder.record if recorder else None
        )
        (output,) = read_outputs(
            [chunk], lambda rows: logits[rows[0] - first : rows[-1] + 1 - first], self._sampler, recorder
        )
        return output

    def _take_cache(self, sequence: Sequence, tokens: list[int], experts: Experts) -> SequenceCache:
        """A recurrent state cannot be wound back, so after a step that failed it is computed again."""
        cache = self._caches.pop(sequence, None)
        if cache is None or cache.length != len(tokens):
            cache = SequenceCache()
            for start in range(0, len(tokens), self._max_batch_tokens):
                self._model.forward(tokens[start : start + self._max_batch_tokens], cache, 0, experts)
        return cache
