"""The reference's matrices. They stay in their stored format, and are decoded a few rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expertd_kernels.reference import Dense, ReferenceKernels
from expertd_kernels.weights import Host, Scaling, Weight

_DECODED_AT_ONCE = 1 << 20  # values
_LARGEST_WHOLE, _SAMPLED_ROWS, _EDGE_ROWS = 1 << 23, 512, 32


def _take(weight: Weight, rows: Host) -> Weight:
    taken = replace(
        weight, values=weight.values[rows], bias=None if weight.bias is None else weight.bias[rows]
    )
    if not weight.scaling:
        return taken
    scales, (height, width) = weight.scaling
    zeros = None if weight.zeros is None else weight.zeros[rows // height]
    return replace(taken, scaling=Scaling(scales[rows // height], (1, width)), zeros=zeros)


def _sample(weight: Weight) -> tuple[Weight, Host]:
    """Of a large matrix: the first rows, the last, where tiles are ragged, and some from all over."""
    count, columns = weight.shape
    rows = np.arange(count)
    if count * columns <= _LARGEST_WHOLE:
        return weight, rows
    some = np.random.default_rng(0).integers(count, size=_SAMPLED_ROWS)
    rows = np.unique(np.concatenate([rows[:_EDGE_ROWS], some, rows[-_EDGE_ROWS:]]))
    return _take(weight, rows), rows


class HostMatrix:
    """Stands for the reference's `Dense`. A row that a sample leaves out gives NaN."""

    def __init__(self, weights: Sequence[Weight], *, sampled: bool) -> None:
        self._parts: list[tuple[Weight, Tensor]] = []
        self.has_bias, height = any(weight.bias is not None for weight in weights), 0
        for weight in weights:
            kept, rows = _sample(weight) if sampled else (weight, np.arange(weight.shape[0]))
            self._parts.append((kept, torch.from_numpy(rows + height)))
            height += weight.shape[0]
        self.shape = height, weights[0].shape[1]

    @property
    def values(self) -> Tensor:
        values = torch.full(self.shape, torch.nan)
        for rows, dense in self.pieces():
            values[rows] = dense.values
        return values

    def pieces(self) -> Iterator[tuple[Tensor, Dense]]:
        """The rows that it has, with their numbers."""
        for weight, rows in self._parts:
            for places in torch.arange(len(rows)).split(max(_DECODED_AT_ONCE // self.shape[1], 1)):
                yield rows[places], Dense.of(_take(weight, places.numpy()))

    def __call__(self, x: Tensor) -> Tensor:
        y = torch.full((len(x), self.shape[0]), torch.nan)
        for rows, dense in self.pieces():
            y[:, rows] = dense(x)
        return y


class FrugalReference(ReferenceKernels):
    def matrix(self, weight: Weight, *below: Weight) -> Any:
        return HostMatrix([weight, *below], sampled=False)


def describe_weights(weights: Sequence[Weight]) -> str:
    def describe(weight: Weight) -> str:
        format, block, scales, zeros = weight.encoding
        parts = {
            f"{scales} scales for blocks of {block}": block,
            "zero points": zeros,
            "a global scale": weight.global_scale is not None,
            "a bias": weight.bias is not None,
        }
        extras = " and ".join(name for name, present in parts.items() if present)
        return f"{list(weight.shape)} in {format}" + (f" with {extras}" if extras else "")

    return " + ".join(map(describe, weights))
