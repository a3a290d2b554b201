"""Dense matrices that keep their stored format, and are decoded as they are read."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.decoders import DEPTH
from expertd_kernels.triton.matrix import (
    DeviceMatrix,
    decode,
    find_rows,
    load_bias,
    load_inputs,
    matrix_type,
    multiply,
)
from expertd_kernels.triton.tiles import DENSE_TILES, ExpertTile, expert_tile
from expertd_kernels.weights import Weight

_GATHERED = 8  # rows for each program


@triton.jit(do_not_specialize=["tokens"])
def linear_quantised(
    x: tl.tensor,
    entry: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Programs that run side by side take the same weights, and so share them in the L2 cache."""
    down = tl.cdiv(tokens, ROWS)
    rows = (tl.program_id(0) % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) // down * COLUMNS + tl.arange(0, COLUMNS)
    # Spare rows and columns repeat real ones, so only the last step along the inputs needs a mask.
    xs, wrapped = x + tl.minimum(rows, tokens - 1) * TYPE.columns, tl.minimum(columns, outputs - 1)
    weights = find_rows(entry, wrapped, TYPE)
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, TYPE.columns, DEPTH):
        y = multiply(load_inputs(xs, k, TYPE.columns, DEPTH), weights, k, y, TYPE)
    real = (rows < tokens) & (columns < outputs)[None, :]
    tl.store(out + rows * outputs + columns[None, :], y + load_bias(entry, wrapped), real)


@triton.jit(do_not_specialize=["count"])
def gather_quantised(
    tokens: tl.tensor,
    entry: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    places, k = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * DEPTH
    tile = decode(find_rows(entry, tl.load(tokens + tl.minimum(places, count - 1)), TYPE), k, TYPE)
    columns = k + tl.arange(0, DEPTH)[None, :]
    real = (places < count)[:, None] & (columns < TYPE.columns)
    tl.store(out + places[:, None] * TYPE.columns + columns, tile, real)


class DenseQuantised:
    dtype = torch.bfloat16  # of its products

    def __init__(self, weight: Weight, device: torch.device) -> None:
        self._outputs, self._width = weight.shape
        self._type = matrix_type(weight.encoding, self._width)
        self.parts = DeviceMatrix.of(weight, device)
        self._entry = gpu.to_device(np.array(self.parts.addresses(), np.int64), device)
        self._warm = gpu.INTERPRETED

    def rows(self, tokens: Tensor) -> Tensor:
        out = tokens.new_empty((len(tokens), self._width), dtype=torch.float32)
        grid = triton.cdiv(len(tokens), _GATHERED), triton.cdiv(self._width, DEPTH.value)
        arguments = gpu.packed(tokens, torch.int32), self._entry, out, len(tokens)
        gpu.launch(gather_quantised, grid, *arguments, self._type, _GATHERED)
        return out

    def __call__(self, x: Tensor) -> Tensor:
        """The first call compiles every tile, so a warm-up need not try each size of batch."""
        if x.shape[1:] != (self._width,):
            raise ValueError(f"x has shape {tuple(x.shape)}, but the weights take {self._width} columns")
        x = gpu.packed(x, self.dtype)
        if not self._warm:
            for tile in DENSE_TILES:
                self._run(x.new_zeros(1, self._width), tile)
            self._warm = True
        return self._run(x, expert_tile(DENSE_TILES, len(x), 1))

    def _run(self, x: Tensor, tile: ExpertTile) -> Tensor:
        y = x.new_empty((len(x), self._outputs), dtype=torch.float32)
        grid = (triton.cdiv(len(x), tile.rows) * triton.cdiv(self._outputs, tile.columns),)
        sizes = len(x), self._outputs, self._type, tile.rows, tile.columns
        gpu.launch(linear_quantised, grid, x, self._entry, y, *sizes, **tile.options)
        return y
