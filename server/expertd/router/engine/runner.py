"""Runs one step's chunks through the model."""

import numpy as np

from expertd.models.decoder import Decoder
from expertd.router.engine.routed_experts import RecordedExperts, RouteRecorder
from expertd.router.engine.scheduler import Chunk
from expertd.router.engine.sequence import Score
from expertd.router.sampling.sampler import ChunkOutput, Sampler
from expertd.weights.experts import Experts
from expertd_kernels import Array, Batch


class ModelRunner:
    def __init__(self, decoder: Decoder, experts: Experts, blocks: int) -> None:
        self._decoder, self._experts, self._kernels = decoder, experts, decoder.kernels
        self._caches, self._sampler = decoder.new_caches(blocks), Sampler(decoder.kernels)

    def run(self, chunks: list[Chunk]) -> list[ChunkOutput]:
        starts = np.cumsum([0, *(chunk.end - chunk.start for chunk in chunks)]).tolist()
        tokens = self._ints([token for s, start, end in chunks for token in s.tokens[start:end]])
        routes = (
            RouteRecorder(self._kernels) if any(chunk.sequence.wants_routes for chunk in chunks) else None
        )
        experts = RecordedExperts(self._experts, routes) if routes else self._experts
        try:
            hidden = self._decoder.forward(tokens, self._batch(chunks, starts), self._caches, experts)
        finally:
            experts.confirm()

        results = [
            ChunkOutput(self._score_prompt(chunk, hidden, row))
            for chunk, row in zip(chunks, starts, strict=False)
        ]
        sampled = [n for n, (s, _, end) in enumerate(chunks) if end == len(s.tokens) and not s.ending]
        if sampled:
            logits = self._decoder.logits(hidden[self._ints([starts[n + 1] - 1 for n in sampled])])
            self._sampler.sample(logits, [chunks[n] for n in sampled], [results[n] for n in sampled])
        if routes:
            for result, chunk, row in zip(results, chunks, starts, strict=False):
                routes.fill(result, chunk, row)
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
        shift = first_row - chunk.start
        return self._sampler.score_prompt(
            chunk, lambda a, b: self._decoder.logits(hidden[a + shift : b + shift])
        )

    def _ints(self, values: list[int]) -> Array:
        return self._kernels.upload(np.array(values, np.int32))
