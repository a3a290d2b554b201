"""A step's inputs on the device. Each buffer has room for the largest step, and never moves."""

import numpy as np

from expertd.models.rope import Rope
from expertd.router.engine.scheduler import Chunk
from expertd.router.engine.step import StepLimits
from expertd_kernels import BLOCK_TOKENS, Array, Batch, Host, Kernels


class InputBuffers:
    def __init__(self, kernels: Kernels, rope: Rope, limits: StepLimits) -> None:
        self._kernels, self._rope = kernels, rope
        table = limits.sequences * -(-limits.context // BLOCK_TOKENS)
        self._tokens, self._starts, self._lengths, self._block_table = (
            kernels.upload(np.zeros(size, np.int32))
            for size in (limits.tokens, limits.sequences + 1, limits.sequences, table)
        )
        self._cos, self._sin = (
            kernels.upload(np.zeros(limits.tokens * len(rope.frequencies), np.float32)) for _ in range(2)
        )

    def fill(self, chunks: list[Chunk], starts: list[int]) -> tuple[Array, Batch]:
        """Returns views of the tokens and of their batch, which the next `fill` overwrites."""
        tokens = [token for sequence, start, end in chunks for token in sequence.tokens[start:end]]
        table = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
        for row, chunk in zip(table, chunks, strict=True):
            row[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
        cos, sin = self._rope.at(np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks]))
        return self._write(self._tokens, np.array(tokens, np.int32)), Batch(
            starts=self._write(self._starts, np.array(starts, np.int32)),
            lengths=self._write(self._lengths, np.array([chunk.end for chunk in chunks], np.int32)),
            blocks=self._write(self._block_table, table),
            cos=self._write(self._cos, cos),
            sin=self._write(self._sin, sin),
        )

    def _write(self, buffer: Array, values: Host) -> Array:
        view = buffer[: values.size].reshape(values.shape)
        view[:] = self._kernels.upload(values)
        return view
