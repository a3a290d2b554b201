"""Dense projections, by torch where they are plain, and the norm before them."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.interface import Norm
from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.dense_quantised import DenseQuantised
from expertd_kernels.triton.matrix import DeviceMatrix
from expertd_kernels.weights import PLAIN, Weight


@dataclass(frozen=True)
class Dense:
    values: Tensor  # [out, in]
    bias: Tensor | None

    @cached_property
    def widened(self) -> "Dense":
        return Dense(self.values.float(), self.bias)

    @property
    def dtype(self) -> torch.dtype:
        """That of its products."""
        return self.values.dtype

    def rows(self, tokens: Tensor) -> Tensor:
        return self.values.index_select(0, tokens).float()

    def __call__(self, x: Tensor) -> Tensor:
        """Rounds `x` to the weights' format, and gives the float32 sums."""
        x, weights = gpu.packed(x, self.values.dtype), self.values.T
        y = x.new_empty((len(x), len(self.values)), dtype=torch.float32)  # `out` also keeps autocast away
        if x.device.type == "cpu" or x.dtype is torch.float32:  # only GPUs have `out_dtype`
            torch.mm(x.float(), weights.float(), out=y)
        else:
            torch.mm(x, weights, out_dtype=torch.float32, out=y)
        return y if self.bias is None else y.add_(self.bias)


class Stack:
    """Matrices one above another, each in its own format."""

    def __init__(self, parts: list[Dense | DenseQuantised]) -> None:
        self.parts = parts
        dtypes = {part.dtype for part in parts}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32

    def __call__(self, x: Tensor) -> Tensor:
        x = gpu.packed(x, self.dtype)
        return torch.cat([part(x) for part in self.parts], dim=1)


Projection: TypeAlias = Dense | DenseQuantised | Stack


def bind(weight: Weight, device: torch.device) -> Dense | DenseQuantised:
    if weight.format not in PLAIN:
        return DenseQuantised(weight, device)
    parts = DeviceMatrix.of(weight, device)
    return Dense(parts.values, parts.bias)


@triton.jit
def normalize_rows(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    columns = tl.arange(0, PADDED)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = tl.load(x + at, real, other=0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * tl.load(gain + columns, real, other=0.0)
    tl.store(out + at, values.to(out.dtype.element_ty), real)


def normalize(x: Tensor, norm: Norm[Tensor], dtype: torch.dtype) -> Tensor:
    tokens, width = x.shape
    if norm.weight.shape != (width,):
        raise ValueError("the norm's width differs from the rows'")
    out = x.new_empty(x.shape, dtype=dtype)
    arguments = gpu.packed(x, torch.float32), gpu.packed(norm.weight, torch.float32), out, float(norm.eps)
    gpu.launch(normalize_rows, (tokens,), *arguments, width, triton.next_power_of_2(width))
    return out
