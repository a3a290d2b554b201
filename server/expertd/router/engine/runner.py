"""Runs a step through the native decoder: all its chunks as one batch, on the state that its mixers keep."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial

import numpy as np

from expertd.models.decoder import Decoder
from expertd.models.moe import Experts
from expertd.models.state import PoolSizes
from expertd.router.dispatch.overlap import OverlapChooser, overlapped
from expertd.router.engine.buffers import GatheredInputs, InputBuffers
from expertd.router.engine.routed_experts import RecordedExperts, RouteRecorder
from expertd.router.engine.sequence import Chunk, halves
from expertd.router.engine.step import ChunkInput, ChunkOutput, PreparedStep, Runner, StepLimits, read_outputs
from expertd.router.sampling.sampler import Sampler
from expertd_kernels import Array


class ModelRunner(Runner):
    def __init__(
        self, decoder: Decoder, pools: PoolSizes, limits: StepLimits, overlap: OverlapChooser | None = None
    ) -> None:
        self.decoder, self.pools, self.limits = decoder, pools, limits
        # The spare blocks are for padding. The spare slot passes a state between two micro-batches.
        slots = pools.slots + bool(overlap and pools.slots)
        self.states = decoder.new_states(PoolSizes(pools.blocks + 1, pools.window_blocks + 1, slots))
        self._overlap = overlap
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
        tokens = wanted[-1].rows.stop
        with self._overlap.step(tokens, len(wanted)) if self._overlap else nullcontext(False) as overlaps:
            if overlaps:
                hidden = self._forward_halves(inputs.chunks, experts)
            else:
                self.buffers.write(inputs)
                hidden = decoder.forward(self.buffers.views(inputs)[0], self.states, experts)

        def logits_of(rows: Sequence[int]) -> Array:
            return decoder.logits(hidden[kernels.upload(np.array(rows, np.int32))])

        outputs = read_outputs(wanted, logits_of, self.sampler, recorder)
        for chunk, output in zip(wanted, outputs, strict=True):
            output.hidden = hidden[chunk.rows.start : chunk.rows.stop]
        return outputs

    @cached_property
    def _second_buffers(self) -> InputBuffers:
        return InputBuffers(self.decoder, self.limits)

    def _forward_halves(self, chunks: list[Chunk], experts: Experts) -> Array:
        passes = []
        for buffers, half in zip(
            (self.buffers, self._second_buffers), halves(chunks, self.pools.slots), strict=True
        ):
            buffers.write(inputs := buffers.gather(half))
            passes.append(partial(self.decoder.start, buffers.views(inputs)[0], self.states))
        return overlapped(self.decoder.kernels, experts, passes)
