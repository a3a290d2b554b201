"""Runs each kind of step once before the first request, so that no kernel is compiled while serving."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from expertd.models.decoder import Decoder
from expertd.models.moe import Deferred, Pending
from expertd.models.state import PoolSizes, blocks_for
from expertd.router.engine.runner import ModelRunner
from expertd.router.engine.sequence import Chunk, EngineRequest, Sequence
from expertd.router.engine.step import StepLimits
from expertd_kernels import Array, Owners


class _NoExperts:
    """Drops every pair, after the same kernels as a real call."""

    def __init__(self, decoder: Decoder) -> None:
        self._kernels, self._layers = decoder.kernels, decoder.spec.experts

    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> Pending:
        shape = self._layers[layer]
        ids[:] = -1
        _, slots = self._kernels.split(x, ids, Owners(np.zeros(shape.experts, np.int32)), 1)
        y = self._kernels.combine([], slots, weights, shape.output_size)
        return Deferred(lambda into, _: y if into is None else into)


def warm_up(decoder: Decoder, max_model_len: int) -> None:
    """Runs a prefill, a short decode, and a decode whose block table is as long as any can be."""
    with ThreadPoolExecutor(1) as thread:  # the CPU kernels pin their caller, and its later threads with it
        thread.submit(run_steps, decoder, max_model_len).result()


def run_steps(decoder: Decoder, max_model_len: int) -> None:
    runner = ModelRunner(
        decoder, PoolSizes(1, 1, 1), StepLimits(tokens=3, sequences=1, context=max_model_len)
    )
    for tokens, longest in [(3, 3), (1, 1), (1, max_model_len)]:
        sequence = Sequence(EngineRequest([0] * tokens, max_tokens=1, temperature=1.0, top_k=2, logprobs=1))
        sequence.blocks, sequence.targets = [0] * blocks_for(longest), {tokens: 0}
        runner.prepare([Chunk(sequence, 0, tokens)])(_NoExperts(decoder), lambda: None)
