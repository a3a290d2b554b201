"""A step's inputs on the device. Each buffer has room for the largest step, and never moves."""

import numpy as np

from expertd.models.decoder import Decoder
from expertd.models.state import StepInputs, blocks_for
from expertd.router.engine.sequence import Chunk
from expertd.router.engine.step import StepLimits
from expertd_kernels import Array, Batch, Host, SlotBatch


class InputBuffers:
    def __init__(self, decoder: Decoder, limits: StepLimits) -> None:
        self._kernels, self._keys = decoder.kernels, decoder.spec.batch_keys
        self._is_recurrent = bool(decoder.spec.state_sizes(decoder.format).recurrent)

        def ints(size: int) -> Array:
            return self._kernels.upload(np.zeros(size, np.int32))

        def rows(width: int) -> Array:
            return self._kernels.upload(np.zeros(limits.tokens * width, np.float32))

        self._tokens, self._targets = ints(limits.tokens), ints(limits.tokens)
        self._starts, self._lengths, self._sources = (ints(limits.sequences + 1) for _ in range(3))
        table = limits.sequences * blocks_for(limits.context)
        self._tables = {windowed: ints(table) for windowed in {key.windowed for key in self._keys}}
        ropes = {key.rope for key in self._keys}
        self._angles = {rope: [rows(len(rope.frequencies)) for _ in range(2)] for rope in ropes}
        self._lookups = {lookup: rows(lookup.width) for lookup in decoder.lookups}

    def fill(self, chunks: list[Chunk], first_rows: list[int]) -> StepInputs:
        """Returns views, which the next `fill` overwrites."""
        write = self._write
        tokens = [token for sequence, start, end in chunks for token in sequence.tokens[start:end]]
        positions = np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks])
        starts = write(self._starts, np.array(first_rows, np.int32))
        lengths = write(self._lengths, np.array([chunk.end for chunk in chunks], np.int32))
        tables = {
            windowed: write(one, _block_table(chunks, windowed)) for windowed, one in self._tables.items()
        }
        angles = {rope: list(map(write, both, rope.at(positions))) for rope, both in self._angles.items()}
        return StepInputs(
            tokens=write(self._tokens, np.array(tokens, np.int32)),
            batches={
                key: Batch(starts, lengths, tables[key.windowed], *angles[key.rope]) for key in self._keys
            },
            slots=self._slots(chunks, first_rows, starts) if self._is_recurrent else None,
            lookups={
                lookup: write(
                    buffer, np.concatenate([lookup.rows(one.tokens, *span) for one, *span in chunks])
                )
                for lookup, buffer in self._lookups.items()
            },
        )

    def _slots(self, chunks: list[Chunk], first_rows: list[int], starts: Array) -> SlotBatch:
        targets = np.full(first_rows[-1], -1, np.int32)
        for (sequence, start, _), first_row in zip(chunks, first_rows, strict=False):
            for position, slot in sequence.targets.items():
                targets[first_row + position - start - 1] = slot
        sources = np.array([chunk.sequence.slot for chunk in chunks], np.int32)
        return SlotBatch(starts, self._write(self._sources, sources), self._write(self._targets, targets))

    def _write(self, buffer: Array, values: Host) -> Array:
        view = buffer[: values.size].reshape(values.shape)
        view[:] = self._kernels.upload(values)
        return view


def _block_table(chunks: list[Chunk], windowed: bool) -> Host:
    table = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
    for row, (sequence, _, _) in zip(table, chunks, strict=True):
        first, blocks = (
            (sequence.first_window_block, sequence.window_blocks) if windowed else (0, sequence.blocks)
        )
        row[first : first + len(blocks)] = blocks
    return table
