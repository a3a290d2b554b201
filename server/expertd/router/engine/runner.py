"""Runs a step through the native decoder: all its chunks as one batch, on the state that its mixers keep."""

import itertools
from collections.abc import Sequence

import numpy as np

from expertd.models.decoder import Decoder
from expertd.models.moe import Experts
from expertd.models.state import PoolSizes, StepInputs
from expertd.router.engine.buffers import InputBuffers
from expertd.router.engine.routed_experts import RecordedExperts, RouteRecorder
from expertd.router.engine.sequence import Chunk
from expertd.router.engine.step import ChunkInput, ChunkOutput, StepLimits, read_outputs
from expertd.router.sampling.sampler import Sampler
from expertd_kernels import Array


class ModelRunner:
    def __init__(self, decoder: Decoder, pools: PoolSizes, limits: StepLimits) -> None:
        self._decoder, self._kernels = decoder, decoder.kernels
        self._states = decoder.new_states(pools)
        self._buffers = InputBuffers(decoder, limits)
        self._sampler = Sampler(decoder.kernels)
        self._prepared: tuple[StepInputs, list[ChunkInput]] | None = None

    def prepare(self, chunks: list[Chunk]) -> None:
        starts = list(itertools.accumulate((chunk.end - chunk.start for chunk in chunks), initial=0))
        self._prepared = self._buffers.fill(chunks, starts), list(map(ChunkInput.of, chunks, starts))

    def execute(self, experts: Experts) -> list[ChunkOutput]:
        assert self._prepared
        step, inputs = self._prepared
        recorder = RouteRecorder(self._kernels) if any(chunk.wants_routes for chunk in inputs) else None
        if recorder:
            experts = RecordedExperts(experts, recorder)
        hidden = self._decoder.forward(step, self._states, experts)

        def logits_of(rows: Sequence[int]) -> Array:
            return self._decoder.logits(hidden[self._kernels.upload(np.array(rows, np.int32))])

        return read_outputs(inputs, logits_of, self._sampler, recorder)

    def commit(self) -> None:
        """The new state is in place. Only the state manager's commit makes the next step read it."""
        self._prepared = None
