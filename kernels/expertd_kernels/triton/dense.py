"""Dense projections. In decode one launch holds the norm, the cast, the product, the bias and the residual.

A prefill's rows are normalised and rounded first, and plain matrices then go to cuBLAS.
"""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.interface import Norm
from expertd_kernels.triton import chip
from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.decoders import DEPTH
from expertd_kernels.triton.dense_products import gather_rows, linear_tiles
from expertd_kernels.triton.matrix import DeviceMatrix, matrix_type, product_dtype
from expertd_kernels.triton.norms import norm_arguments, normalize
from expertd_kernels.triton.splits import count_splits, new_counters, new_partials
from expertd_kernels.triton.strides import aligned_rows
from expertd_kernels.triton.tiles import DECODE_ROWS, dense_tiles, expert_tile
from expertd_kernels.weights import PLAIN, Weight

_GATHERED = 8  # rows for each program
_STEPS_PER_SPLIT = 4  # at the least


class Destination(NamedTuple):
    """`out = scale * y`, or `out += scale * y`, in float32 rows whose values are neighbours."""

    out: Tensor
    scale: float = 1.0
    accumulate: bool = False


class Dense:
    """What one launch multiplies by: a plain matrix, or quantised ones of one encoding, one above another."""

    def __init__(self, weights: Sequence[Weight], device: torch.device, *, float8: bool) -> None:
        self._encoding, self._device = weights[0].encoding, device
        self._heights = tuple(weight.shape[0] for weight in weights)
        self.outputs, self.width = sum(self._heights), weights[0].shape[1]
        self.type = matrix_type(self._encoding, self.width, float8=float8)
        self.dtype = product_dtype([self._encoding])
        self.parts = [DeviceMatrix.of(weight, device) for weight in weights]
        self._entries = gpu.to_device(np.array([part.addresses() for part in self.parts], np.int64), device)
        self._counters = new_counters(chip.multiprocessors(device), device)  # more tiles are never split

    def widened(self) -> Self:
        """The same matrix, with products in float32."""
        wide = copy.copy(self)
        wide.dtype = torch.float32
        return wide

    def rows(self, tokens: Tensor, scale: float) -> Tensor:
        out = tokens.new_empty((len(tokens), self.width), dtype=torch.float32)
        grid = triton.cdiv(len(tokens), _GATHERED), triton.cdiv(self.width, DEPTH.value)
        arguments = tokens.int().contiguous(), self._entries, out, float(scale), len(tokens), self.outputs
        gpu.launch(gather_rows, grid, *arguments, matrix_type(self._encoding, self.width), _GATHERED)
        return out

    def multiply(self, x: Tensor, norm: Norm[Tensor] | None, to: Destination) -> None:
        """`x` is `[T, in]`, or `[T, heads, in]` for a matrix that has each head's rows in turn."""
        heads, head_stride = (x.shape[1], x.stride(1)) if x.ndim == 3 else (1, 0)
        heights = tuple(height // heads for height in self._heights)
        tile = expert_tile(dense_tiles(self.dtype, self.type.decoding), len(x), 1)
        tiles = triton.cdiv(len(x), tile.rows) * sum(triton.cdiv(height, tile.columns) for height in heights)
        may_split = x.ndim == 2 and len(x) <= DECODE_ROWS
        most = self.width // (tile.depth * _STEPS_PER_SPLIT) if may_split else 1
        splits = count_splits(tiles, most, self._device)
        gpu.launch(
            linear_tiles,
            (tiles * splits, heads),
            x,
            *(x.stride(0), head_stride, *norm_arguments(norm, self.width), self._entries),
            *(to.out, to.out.stride(0), float(to.scale), int(to.accumulate), len(x)),
            *(
                new_partials(tiles, splits, tile.rows * (tile.columns + 1), self._device),
                self._counters,
                splits,
            ),
            *(self.type, getattr(tl, str(self.dtype).removeprefix("torch.")), heights),
            *(tile.rows, tile.columns, tile.depth, may_split),
            **tile.options,
        )

    def multiply_prefill(self, x: Tensor, to: Destination) -> None:
        x = gpu.packed(x, self.dtype)
        if not self.type.plain:
            return self.multiply(x, None, to)
        is_direct = to.out.is_contiguous() and not to.accumulate
        y = to.out if is_direct else x.new_empty(to.out.shape, dtype=torch.float32)
        if x.device.type == "cpu" or x.dtype is torch.float32:  # only GPUs have `out_dtype`
            torch.mm(x.float(), self._values.T.float(), out=y)  # `out` also keeps autocast away
        else:
            torch.mm(x, self._values.T, out_dtype=torch.float32, out=y)
        if (bias := self.parts[0].bias) is not None:
            y.add_(bias)
        if to.accumulate:
            to.out.add_(y, alpha=to.scale)
        elif to.scale != 1 or not is_direct:
            torch.mul(y, to.scale, out=to.out)
        return None

    @cached_property
    def _values(self) -> Tensor:
        return self.parts[0].values.to(self.dtype)


class Stack:
    """Matrices one above another, each in its own format. Each writes its own columns of one output."""

    def __init__(self, members: Sequence[Dense]) -> None:
        self.members = members
        self.outputs, self.width = sum(member.outputs for member in members), members[0].width
        dtypes = {member.dtype for member in members}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        self._compiled: set[tuple[int, bool]] = set()

    @classmethod
    def of(cls, weights: Sequence[Weight], device: torch.device, *, float8: bool) -> Self:
        if len({weight.shape[1] for weight in weights}) > 1:
            raise ValueError("stacked matrices must have the same number of columns")
        runs: list[list[Weight]] = []
        for weight in weights:
            if runs and weight.format not in PLAIN and weight.encoding == runs[-1][0].encoding:
                runs[-1].append(weight)
            else:
                runs.append([weight])
        return cls([Dense(run, device, float8=float8) for run in runs])

    @property
    def single(self) -> Dense | None:
        return self.members[0] if sum(len(member.parts) for member in self.members) == 1 else None

    @cached_property
    def widened(self) -> "Stack":
        return Stack([member.widened() for member in self.members])

    def __call__(self, x: Tensor, norm: Norm[Tensor] | None = None, scale: float = 1.0) -> Tensor:
        out = x.new_empty((len(x), self.outputs), dtype=torch.float32)
        self.project(x, norm, Destination(out, scale))
        return out

    def project(self, x: Tensor, norm: Norm[Tensor] | None, to: Destination) -> None:
        """The first call of a kind compiles every tile, so a warm-up need not try each size of batch."""
        heads = x.shape[1] if x.ndim == 3 else 1
        if x.shape[-1] != self.width or to.out.shape != (len(x), self.outputs) or self.outputs % heads:
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but the weights are {self.outputs} by {self.width}"
            )
        kind = heads, norm is None
        if norm and len(norm.weight) != self.width:
            raise ValueError("the norm's width differs from the rows'")
        if not gpu.INTERPRETED and kind not in self._compiled:
            for rows in (1, DECODE_ROWS, DECODE_ROWS + 1):
                scratch = Destination(to.out.new_empty(rows, self.outputs))
                self._project(x.new_zeros(rows, *x.shape[1:]), norm, scratch)
            self._compiled.add(kind)
        self._project(x, norm, to)

    def _project(self, x: Tensor, norm: Norm[Tensor] | None, to: Destination) -> None:
        is_prefill = x.ndim == 2 and len(x) > DECODE_ROWS
        if is_prefill:
            x = normalize(x, norm, self._dtype) if norm else gpu.packed(x, self._dtype)
        else:
            x = aligned_rows(x, torch.float32)
        outs = to.out.split([member.outputs for member in self.members], 1)
        for member, out in zip(self.members, outs, strict=True):
            if is_prefill:
                member.multiply_prefill(x, to._replace(out=out))
            else:
                member.multiply(x, norm, to._replace(out=out))
