"""Weights in int8 and int4, with a bfloat16 scale for each group of 32.

A row is cut into spans of 512 columns, and those into runs of 64. Group g of a span is columns 4g to 4g + 3
of each of its runs, which is what one lane of a vector sees. A stored row has its values, padded to whole
runs of bytes, and then 16 scales for each span. int8 values are signed bytes. int4 values have 8 added,
and two runs share their bytes: the first has the low halves.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

RUN, SPAN, GROUPS = 64, 512, 16
_VALUES_AT_ONCE = 1 << 16  # they stay in the processor's cache


def value_bytes(bits: int, columns: int) -> int:
    return -(-columns * bits // (8 * RUN)) * RUN


def row_bytes(bits: int, columns: int) -> int:
    return value_bytes(bits, columns) + -(-columns // SPAN) * GROUPS * 2


def quantise(values: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Stored rows from float32 ones. The result is the same on any machine."""
    step = max(_VALUES_AT_ONCE // values.shape[1], 1)
    with np.errstate(all="ignore"):  # a value that is not finite spoils its group's scale, as it should
        return np.concatenate([_quantise(values[at : at + step], bits) for at in range(0, len(values), step)])


def dequantise(stored: NDArray[Any], bits: int, columns: int) -> NDArray[np.float32]:
    values, scales = np.split(stored, [value_bytes(bits, columns)], axis=1)
    if bits == 4:
        runs = values.reshape(len(stored), -1, 1, RUN)
        values = np.concatenate([runs & 15, runs >> 4], axis=2).reshape(len(stored), -1) - 8
    column = np.arange(columns)
    widened = (np.ascontiguousarray(scales).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.asarray(
        values.view(np.int8)[:, :columns] * widened[:, column // SPAN * GROUPS + column % RUN // 4]
    )


def _quantise(values: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    rows, columns = values.shape
    spans = np.pad(values, [(0, 0), (0, -columns % SPAN)]) if columns % SPAN else values
    runs = spans.reshape(-1, SPAN // RUN, RUN)
    highest, lowest = _by_group(np.maximum, runs), _by_group(np.minimum, runs)
    if bits == 8:
        scales = _to_bfloat16(np.maximum(highest, -lowest) / 126.5)  # so that no rounding passes 127
        levels = _levels(runs, scales, -127, 127)
    else:  # the largest value takes the level that has no opposite, and least squares then fit the scale
        levels = _levels(runs, np.where(highest > -lowest, highest, lowest) / -8, -8, 7)
        scales = _to_bfloat16(
            _by_group(np.add, runs * levels) / np.maximum(_by_group(np.add, levels * levels), 1)
        )
        levels = _levels(runs, scales, -8, 7) + 8
    stored: NDArray[Any] = levels.astype(np.int8).view(np.uint8)
    if bits == 4:
        stored = stored[:, ::2] | stored[:, 1::2] << 4
    tops = (scales.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    return np.hstack([stored.reshape(rows, -1)[:, : value_bytes(bits, columns)], tops.reshape(rows, -1)])


def _by_group(combine: np.ufunc, runs: NDArray[Any]) -> NDArray[Any]:
    """`[spans, 16]`, combined in a fixed order."""
    while runs.shape[1] > 1:
        runs = combine(*np.split(runs, 2, axis=1))
    pairs = combine(runs[:, 0, ::2], runs[:, 0, 1::2])
    return np.asarray(combine(pairs[:, ::2], pairs[:, 1::2]))


def _levels(runs: NDArray[Any], scales: NDArray[Any], lowest: int, highest: int) -> NDArray[Any]:
    levels = runs * np.where(np.abs(scales) > 1e-30, 1 / scales, 0).repeat(4, axis=1)[:, None]
    return np.asarray(np.rint(levels, out=levels).clip(lowest, highest, out=levels))


def _to_bfloat16(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((values.view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32))
