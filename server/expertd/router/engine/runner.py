"""Runs a step through the native decoder: all its chunks as one batch, on the state that its mixers keep."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from expertd.models.decoder import Decoder
from expertd.models.moe import Experts
from expertd.models.state import PoolSizes
from expertd.router.engine.buffers import GatheredInputs, InputBuffers
from expertd.router.engine.routed_experts import RecordedExperts, RouteRecorder
from expertd.router.engine.sequence import Chunk
from expertd.router.engine.step import ChunkInput, ChunkOutput, PreparedStep, Runner, StepLimits, read_outputs
from expertd.router.sampling.sampler import Sampler
from expertd_kernels import Array


class ModelRunner(Runner):
    def __init__(self, decoder: Decoder, pools: PoolSizes, limits: StepLimits) -> None:
        self.decoder, self.pools, self.limits = decoder, pools, limits
        with_padding = pools._replace(blocks=pools.blocks + 1, window_blocks=pools.window_blocks + 1)
        self.states = decoder.new_states(with_padding)
        self.buffers, self.sampler = InputBuffers(decoder, limits), Sampler(decoder.kernels)

    def prepare(self, chunks: list[Chunk]) -> PreparedStep:
        starts = itertools.accumulate((chunk.end - chunk.start for chunk in chunks), initial=0)
        return partial(self._execute, self.buffers.gather(chunks), list(map(ChunkInput.of, chunks, starts)))

    def can_interrupt(self, chunks: list[Chunk]) -> bool:
        return True

    def _execute(
        self, inputs: GatheredInputs, wanted: list[ChunkInput], experts: Experts, _: Callable[[], None]
    ) -> list[ChunkOutput]:
        decoder, kernels = self.decoder, self.decoder.kernels
        recorder = RouteRecorder(kernels) if any(chunk.wants_routes for chunk in wanted) else None
        if recorder:
            experts = RecordedExperts(experts, recorder)
        self.buffers.write(inputs)
        hidden = decoder.forward(self.buffers.views(inputs)[0], self.states, experts)

        def logits_of(rows: Sequence[int]) -> Array:
            return decoder.logits(hidden[kernels.upload(np.array(rows, np.int32))])

        return read_outputs(wanted, logits_of, self.sampler, recorder)
