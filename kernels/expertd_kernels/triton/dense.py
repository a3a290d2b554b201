"""Dense projections, by torch, and the norm before them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.interface import Norm
from expertd_kernels.triton import device as gpu
from expertd_kernels.weights import Format, Weight


@dataclass(frozen=True)
class Dense:
    values: Tensor  # [out, in]
    bias: Tensor | None
    scales: Tensor | None = None  # of a quantised expert's matrix, which only the experts' kernels read

    @classmethod
    def of(cls, weight: Weight, device: torch.device) -> Self:
        """Values that are already on the device are not copied."""
        dtype = gpu.DTYPES[weight.format]

        def moved(values: Any) -> Tensor:
            return (values if isinstance(values, Tensor) else torch.tensor(values)).to(device)

        bias = None if weight.bias is None else moved(weight.bias).float()
        scales = moved(weight.scaling.values).contiguous() if weight.scaling else None
        if scales is not None and weight.format is Format.FLOAT8:
            scales = scales.float()
        return cls(gpu.packed(moved(weight.values).view(dtype), dtype), bias, scales)

    @cached_property
    def widened(self) -> "Dense":
        return Dense(self.values.float(), self.bias)

    @property
    def dtype(self) -> torch.dtype:
        """That of its products."""
        return self.values.dtype

    def rows(self, tokens: Tensor) -> Tensor:
        return self.values.index_select(0, tokens).float()

    def addresses(self) -> list[int]:
        return [0 if part is None else part.data_ptr() for part in (self.values, self.bias, self.scales)]

    def __call__(self, x: Tensor) -> Tensor:
        """Rounds `x` to the weights' format, and gives the float32 sums."""
        x, weights = gpu.packed(x, self.values.dtype), self.values.T
        y = x.new_empty((len(x), len(self.values)), dtype=torch.float32)  # `out` also keeps autocast away
        if x.device.type == "cpu" or x.dtype is torch.float32:  # only GPUs have `out_dtype`
            torch.mm(x.float(), weights.float(), out=y)
        else:
            torch.mm(x, weights, out_dtype=torch.float32, out=y)
        return y if self.bias is None else y.add_(self.bias)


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
