"""Where a tensor, and a matrix with all its parts, lie in a checkpoint."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from expertd.runtime.errors import ExpertdError
from expertd_kernels import WHOLE, Encoding, Format, Host, Scaling, Weight


@dataclass(frozen=True, slots=True)
class Region:
    """Where a tensor lies in a checkpoint. Its shape counts stored items, and it is read row-major."""

    file: int
    offset: int
    shape: tuple[int, ...]
    format: Format
    strides: tuple[int, ...] = ()  # in items; none if it is row-major in the file too
    block: tuple[int, int] = (1, 1)  # of scales: the rows and columns that each is for
    columns: int = 0  # of a matrix in int8 or int4, whose rows are padded
    layout: str = ""  # if the file arranges it in another way; see `layouts.py`

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.format.storage.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether the file has it just as memory will."""
        return not (self.strides or self.layout)

    @property
    def steps(self) -> tuple[int, ...]:
        """Its strides, whether or not it is row-major."""
        return self.strides or _packed(self.shape)

    def rows(self, start: int, count: int, every: int = 1) -> "Region":
        first, *rest = self.steps
        return self._part(start * first, (count, *self.shape[1:]), (first * every, *rest))

    def narrowed(self, axis: int, start: int, count: int) -> "Region":
        shape = *self.shape[:axis], count, *self.shape[axis + 1 :]
        return self._part(start * self.steps[axis], shape, self.steps)

    def item(self, index: int) -> "Region":
        return self._part(index * self.steps[0], self.shape[1:], self.steps[1:])

    def transposed(self) -> "Region":
        return self._part(0, self.shape[::-1], self.steps[::-1])

    def _part(self, skipped: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Region":
        offset = self.offset + skipped * (1 if self.layout == "powers" else self.format.storage.itemsize)
        return replace(self, offset=offset, shape=shape, strides=() if strides == _packed(shape) else strides)

    def view(self, memory: Host) -> Host:
        """The first bytes of `memory`, with this tensor's shape and storage type."""
        return memory[: self.nbytes].view(self.format.storage).reshape(self.shape)


def _packed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class StoredMatrix(NamedTuple):
    """A matrix's parts, which are those of a `Weight`."""

    values: Region
    bias: Region | None = None
    scales: Region | None = None
    zeros: Region | None = None
    global_scale: Region | None = None

    @property
    def shape(self) -> tuple[int, int]:
        rows, items = self.values.shape
        return rows, self.values.columns or self.values.format.columns_in(items)

    @property
    def regions(self) -> list[Region]:
        return [region for region in self if region]

    @property
    def encoding(self) -> Encoding:
        if not self.scales:
            return Encoding(self.values.format)
        return Encoding(self.values.format, self.scales.block, self.scales.format, self.zeros is not None)

    def item(self, index: int) -> "StoredMatrix":
        """One of a stack of matrices."""
        return StoredMatrix(self.values.item(index), *(part and part.item(index) for part in self[1:]))

    def rows(self, start: int, count: int, every: int = 1) -> "StoredMatrix":
        if any(part.layout.startswith(("awq", "gptq", "compressed")) for part in self.regions):
            raise ExpertdError("cannot serve gate and up rows that are packed together in this quantisation")

        def blocks(part: Region | None) -> Region | None:
            if not part or (height := part.block[0]) == WHOLE:
                return part
            if start % height or (every > 1 and height > 1):
                raise ExpertdError("cannot serve experts whose gate and up rows share a block of scales")
            return part.rows(start // height, -(-count // height), every)

        values, bias = (
            self.values.rows(start, count, every),
            self.bias and self.bias.rows(start, count, every),
        )
        return StoredMatrix(values, bias, blocks(self.scales), blocks(self.zeros), self.global_scale)

    def bind(self, large: Callable[[Region], Any], small: Callable[[Region], Any]) -> Weight:
        """`large` gives the parts that have something for each row of blocks, and `small` the others."""
        scales, bias = self.scales, small(self.bias) if self.bias else None
        if self.bias and isinstance(bias, np.ndarray) and self.bias.format is not Format.FLOAT32:
            bias = self.bias.format.widen(bias)
        return Weight(
            large(self.values),
            self.values.format,
            bias,
            Scaling((large if scales.block[0] == 1 else small)(scales), scales.block) if scales else None,
            self.values.columns,
            scales.format if scales else None,
            self.zeros and small(self.zeros),
            self.global_scale and small(self.global_scale),
        )
