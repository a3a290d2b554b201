"""The RMS norm, where no product takes it in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.interface import Norm
from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.strides import aligned_rows


@triton.jit
def normalize_row(x: tl.tensor, gain: tl.tensor, eps: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    real = columns < WIDTH
    values = tl.load(x + columns, real, other=0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * tl.load(gain + columns, real, other=0.0)
    tl.store(out + columns, gpu.rounded(values, out.dtype.element_ty), real)


@triton.jit
def normalize_runs(
    x: tl.tensor, x_stride: tl.tensor, gain: tl.tensor, eps: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr
) -> None:
    token, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    place = token * tl.num_programs(1) + run
    normalize_row(x + token * x_stride + run * WIDTH, gain, eps, out + place * WIDTH, WIDTH)


def norm_arguments(norm: Norm[Tensor] | None, width: int) -> tuple[Tensor | None, float]:
    """A kernel's `gain` and `eps`."""
    if norm is None:
        return None, 0.0
    if norm.weight.shape != (width,):
        raise ValueError("the norm's width differs from the rows'")
    return gpu.packed(norm.weight, torch.float32), float(norm.eps)


def normalize(x: Tensor, norm: Norm[Tensor], dtype: torch.dtype) -> Tensor:
    """Each run of `len(norm.weight)` columns on its own."""
    width = len(norm.weight)
    runs, rest = divmod(x.shape[1], width)
    if rest:
        raise ValueError("the norm's width does not divide the rows'")
    x, out = aligned_rows(x, torch.float32), x.new_empty(x.shape, dtype=dtype)
    gpu.launch(normalize_runs, (len(x), runs), x, x.stride(0), *norm_arguments(norm, width), out, width)
    return out
