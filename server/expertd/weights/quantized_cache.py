"""Experts in int8 or int4: a checkpoint of our own in the cache, which workers read like any other."""

import itertools
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from expertd.hardware.host import usable_cores
from expertd.weights import derived
from expertd.weights.checkpoint import FORMATS, SINGLE_FILE, Checkpoint
from expertd.weights.experts import ExpertLayer, ExpertRegions, aligned, quantized_format
from expertd.weights.regions import Region
from expertd_kernels import Format, Host, integers

log = logging.getLogger("expertd")
VERSION = 1  # raise it with any change to the bytes, and the protocol in `wire.py` too
_SOURCE_BYTES_AT_ONCE = 48 << 20  # unless one matrix is larger. Each takes about five times that meanwhile.


class _Stack(NamedTuple):
    """One role of all of a layer's experts."""

    layer: int
    role: str
    sources: list[Region]
    format: Format

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.role}"

    @property
    def region(self) -> Region:
        rows, *columns = self.sources[0].shape
        if not columns:
            return Region(0, 0, (len(self.sources), rows), Format.FLOAT32)
        shape = len(self.sources), rows, integers.row_bytes(self.format.bits, *columns)
        return Region(0, 0, shape, self.format, columns=columns[0])


class _LeasedCheckpoint(Checkpoint):
    def __init__(self, path: Path, lease: derived.Lease) -> None:
        super().__init__(path, disposable=True)
        self._lease = lease


def quantized(values: Host, format: Format) -> Host:
    """Any rows of a float32 matrix, as they are stored. A bias stays as it is."""
    return integers.quantise(values, format.bits) if values.ndim == 2 else values


def quantized_sizes(layers: Sequence[ExpertLayer], format: Format) -> list[ExpertLayer]:
    """The layers with the sizes that they will have, and no place yet."""
    return _layers(layers, format, lambda stack: stack.region)


def open_quantized(
    source: Checkpoint, layers: Sequence[ExpertLayer], format: Format | None
) -> tuple[Checkpoint, Sequence[ExpertLayer]]:
    """Opens what a worker reads."""
    if format is None:
        return source, layers
    family = derived.root("experts") / f"{derived.digest(source.path.resolve())}-{format}"
    places = [
        (r.file, r.offset, r.shape, r.strides) for stack in _stacks(layers, format) for r in stack.sources
    ]
    in_8_bits = [number for number, layer in enumerate(layers) if layer.needs_8_bits]
    digest = derived.digest([source.fingerprint, source.file_states, places, *in_8_bits])
    folder = family / f"v{VERSION}-{digest}"

    def write(into: Path) -> None:
        stacks = list(_stacks(layers, format))
        derived.require_room(into, sum(stack.region.nbytes for stack in stacks))
        log.warning("quantising the experts into %s; later starts reuse that", folder)
        _write(into / SINGLE_FILE, source, stacks)

    def found(stack: _Stack) -> Region:
        expected = stack.region
        formats = {"U8": stack.format} if expected.columns else FORMATS
        return replace(copy.region(stack.name, *expected.shape, formats=formats), columns=expected.columns)

    lease = derived.obtain(folder, family, source.path, (one.path for one in source.shards), write)
    copy = _LeasedCheckpoint(folder, lease)
    return copy, _layers(layers, format, found)


def _stacks(layers: Sequence[ExpertLayer], format: Format) -> Iterator[_Stack]:
    for number, layer in enumerate(layers):
        experts = [expert.parts for expert in layer.experts]
        own_format = quantized_format(format, layer.needs_8_bits)
        for role in experts[0]:
            yield _Stack(number, role, [parts[role] for parts in experts], own_format)


def _layers(
    layers: Sequence[ExpertLayer], format: Format, find: Callable[[_Stack], Region]
) -> list[ExpertLayer]:
    result = []
    for number, stacks in itertools.groupby(_stacks(layers, format), lambda stack: stack.layer):
        whole, layer = {stack.role: find(stack) for stack in stacks}, layers[number]
        items = (
            {role: one.item(index) for role, one in whole.items()} for index in range(len(layer.experts))
        )
        result.append(replace(layer, experts=tuple(map(ExpertRegions.of, items))))
    return result


def _write(path: Path, source: Checkpoint, stacks: list[_Stack]) -> None:
    """Writes a safetensors file, an expert at a time. The library would want all of it in memory."""
    ends = [0, *itertools.accumulate(stack.region.nbytes for stack in stacks)]
    entries = {
        stack.name: {
            "dtype": "U8" if stack.region.columns else "F32",
            "shape": stack.region.shape,
            "data_offsets": span,
        }
        for stack, span in zip(stacks, itertools.pairwise(ends), strict=True)
    }
    header = json.dumps(entries).encode()
    header = header.ljust(aligned(8 + len(header)) - 8)

    def converted(region: Region, format: Format) -> bytes:
        return quantized(source.read_floats(region), format).tobytes()

    with path.open("wb") as file, ThreadPoolExecutor(usable_cores()) as threads:
        file.write(len(header).to_bytes(8, "little") + header)
        for stack in stacks:
            count = max(_SOURCE_BYTES_AT_ONCE // stack.sources[0].nbytes, 1)
            for first in range(0, len(stack.sources), count):
                some = stack.sources[first : first + count]
                file.writelines(threads.map(converted, some, itertools.repeat(stack.format)))
        file.flush()
        os.fsync(file.fileno())
