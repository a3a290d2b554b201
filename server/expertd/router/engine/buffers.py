"""A step's inputs on the device. They lie in two buffers, which have room for any step and never move."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from expertd.models.decoder import Decoder
from expertd.models.state import StepInputs, blocks_for
from expertd.router.engine.sequence import Chunk
from expertd.router.engine.step import StepLimits
from expertd_kernels import Array, Batch, Host, Sampling, SlotBatch

_ALIGNMENT = 4  # items, which are 16 bytes
_NO_SETTINGS = np.zeros((0, len(Sampling._fields)), np.float32)


class _Packed(NamedTuple):
    """Named arrays, one after another. Where each lies follows from their shapes alone."""

    values: Host
    places: dict[object, tuple[int, tuple[int, ...]]]

    @classmethod
    def of(cls, arrays: Mapping[object, Host], dtype: type) -> Self:
        sizes = (array.size + -array.size % _ALIGNMENT for array in arrays.values())
        *starts, end = itertools.accumulate(sizes, initial=0)
        places = {name: (start, arrays[name].shape) for name, start in zip(arrays, starts, strict=True)}
        packed = cls(np.zeros(end, dtype), places)
        for name, array in arrays.items():
            packed.view(packed.values, name)[:] = array
        return packed

    def view(self, buffer: Array, name: object) -> Array:
        start, shape = self.places[name]
        return buffer[start : start + math.prod(shape)].reshape(shape)


class GatheredInputs(NamedTuple):
    """A step's inputs on the host. Its tokens are read when it runs, so they may still be unknown."""

    chunks: list[Chunk]
    ints: _Packed
    floats: _Packed


class InputBuffers:
    def __init__(self, decoder: Decoder, limits: StepLimits) -> None:
        self._kernels, self._keys, self._lookups = decoder.kernels, decoder.spec.batch_keys, decoder.lookups
        self._is_recurrent = bool(decoder.spec.state_sizes(decoder.format).recurrent)
        self._windowed, self._ropes = {key.windowed for key in self._keys}, {key.rope for key in self._keys}
        ints = [limits.tokens] * 2 + [limits.sequences + 1] * 3
        ints += [limits.sequences * blocks_for(limits.context)] * len(self._windowed)
        widths = [len(rope.frequencies) for rope in self._ropes] * 2 + [one.width for one in self._lookups]
        floats = [limits.tokens * width for width in (*widths, _NO_SETTINGS.shape[1])]
        self._ints, self._floats = (
            self._kernels.upload(np.zeros(sum(sizes) + _ALIGNMENT * len(sizes), dtype))
            for sizes, dtype in [(ints, np.int32), (floats, np.float32)]
        )

    def gather(self, chunks: list[Chunk], width: int = 0, settings: Host = _NO_SETTINGS) -> GatheredInputs:
        """`width` is that of the block tables, if not the least. It leaves the device alone."""
        starts = np.cumsum([0, *(chunk.end - chunk.start for chunk in chunks)])
        positions = np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks])
        width = width or max(len(chunk.sequence.blocks) for chunk in chunks)
        ints: dict[object, Host] = {
            "tokens": np.zeros(len(positions)),
            "starts": starts,
            "lengths": np.array([chunk.end for chunk in chunks]),
        }
        ints |= {("blocks", windowed): block_table(chunks, windowed, width) for windowed in self._windowed}
        if self._is_recurrent:
            ints["sources"] = np.array([chunk.sequence.slot for chunk in chunks])
            ints["targets"] = _targets(chunks, starts.tolist())
        floats: dict[object, Host] = {"settings": settings}
        for rope in self._ropes:
            floats["cos", rope], floats["sin", rope] = rope.at(positions)
        floats |= {lookup: np.zeros((len(positions), lookup.width), np.float32) for lookup in self._lookups}
        return GatheredInputs(chunks, _Packed.of(ints, np.int32), _Packed.of(floats, np.float32))

    def write(self, gathered: GatheredInputs) -> None:
        chunks, ints, floats = gathered
        ints.view(ints.values, "tokens")[:] = [token for chunk in chunks for token in chunk.tokens]
        for lookup in self._lookups:
            rows = []
            for sequence, start, end in chunks:
                with sequence.followed_by(sequence.draft):
                    rows.append(lookup.rows(sequence.tokens, start, end))
            floats.view(floats.values, lookup)[:] = np.concatenate(rows)
        for buffer, packed in [(self._ints, ints), (self._floats, floats)]:
            buffer[: len(packed.values)] = self._kernels.upload(packed.values)

    def views(self, gathered: GatheredInputs) -> tuple[StepInputs, Array]:
        """Where `write` puts the model's inputs, and the settings for sampling."""
        ints = {name: gathered.ints.view(self._ints, name) for name in gathered.ints.places}
        floats = {name: gathered.floats.view(self._floats, name) for name in gathered.floats.places}
        starts, lengths = ints["starts"], ints["lengths"]
        batches = {
            key: Batch(
                starts,
                lengths,
                ints["blocks", key.windowed],
                floats["cos", key.rope],
                floats["sin", key.rope],
            )
            for key in self._keys
        }
        slots = SlotBatch(starts, ints["sources"], ints["targets"]) if self._is_recurrent else None
        lookups: dict[object, Array] = {lookup: floats[lookup] for lookup in self._lookups}
        return StepInputs(ints["tokens"], batches, slots, lookups), floats["settings"]


def _targets(chunks: list[Chunk], first_rows: list[int]) -> Host:
    targets = np.full(first_rows[-1], -1, np.int32)
    for (sequence, start, _), first_row in zip(chunks, first_rows, strict=False):
        for position, slot in sequence.targets.items():
            targets[first_row + position - start - 1] = slot
    return targets


def block_table(chunks: list[Chunk], windowed: bool, width: int) -> Host:
    table = np.zeros((len(chunks), width), np.int32)
    for row, (sequence, _, _) in zip(table, chunks, strict=True):
        first, blocks = (
            (sequence.first_window_block, sequence.window_blocks) if windowed else (0, sequence.blocks)
        )
        row[first : first + len(blocks)] = blocks
    return table
