"""Dense projections whose weights stay in int8, and are decoded as they are read."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.dense import Dense
from expertd_kernels.triton.device import dot
from expertd_kernels.triton.quantised import integer_tile

_ROWS, _COLUMNS, _DEPTH = 32, 32, 64


@triton.jit(do_not_specialize=["tokens"])
def linear_int8(
    x: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, inputs = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)[None, :]
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, WIDTH, DEPTH):
        values = tl.load(x + rows * WIDTH + k + inputs, (rows < tokens) & (inputs < WIDTH - k), other=0.0)
        y = dot(values, integer_tile(matrix, columns % OUTPUTS, k, WIDTH, DEPTH, 8).to(values.dtype), y)
    tl.store(out + rows * OUTPUTS + columns[None, :], y, (rows < tokens) & (columns < OUTPUTS)[None, :])


@triton.jit
def gather_int8(
    tokens: tl.tensor, matrix: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    row, inputs = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[:, None]
    tile = integer_tile(matrix, tl.load(tokens + row + tl.arange(0, 1)), 0, WIDTH, PADDED, 8)
    tl.store(out + row * WIDTH + inputs, tile, inputs < WIDTH)


@dataclass(frozen=True)
class DenseInt8(Dense):
    width: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16

    def rows(self, tokens: Tensor) -> Tensor:
        out = tokens.new_empty((len(tokens), self.width), dtype=torch.float32)
        arguments = gpu.packed(tokens, torch.int32), self.values, out
        gpu.launch(gather_int8, (len(tokens),), *arguments, self.width, triton.next_power_of_2(self.width))
        return out

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (self.width,):
            raise ValueError(f"x has shape {tuple(x.shape)}, but the weights take {self.width} columns")
        y = x.new_empty((len(x), len(self.values)), dtype=torch.float32)
        grid = triton.cdiv(len(self.values), _COLUMNS), triton.cdiv(len(x), _ROWS)
        sizes = len(x), self.width, len(self.values), _ROWS, _COLUMNS, _DEPTH
        gpu.launch(linear_int8, grid, gpu.packed(x, self.dtype), self.values, y, *sizes)
        return y if self.bias is None else y.add_(self.bias)
