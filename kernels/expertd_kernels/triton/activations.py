"""Activation functions, and the gates of experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.interface import Activation
from expertd_kernels.triton import device as gpu

_BLOCK = 1024


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero, the sigmoid would lose its digits."""
    square = x * x
    near = x + x * square * ((2 / 15 - 17 / 315 * square) * square - 1 / 3)
    return tl.where(tl.abs(x) < 0.15, near, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        y = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "sigmoid":
        y = tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        y = _tanh(x)
    elif ACTIVATION == "identity":
        y = x
    elif ACTIVATION == "relu":
        y = tl.where(x < 0, 0.0, x)
    else:
        tl.static_assert(ACTIVATION == "relu2")
        y = tl.where(x < 0, 0.0, x * x)
    return y


@triton.jit
def apply_gate(
    gate: tl.tensor,
    up: tl.tensor,
    ACTIVATION: tl.constexpr,
    CLAMP: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
) -> tl.tensor:
    """`CLAMP` and its numbers are as `clamp_parts` gives them."""
    if CLAMP == "offset" or CLAMP == "swiglu":
        gate = tl.where(gate > FIRST, FIRST, gate)
        up = tl.where(up > FIRST, FIRST, tl.where(up < -FIRST, -FIRST, up))
    if CLAMP == "offset":
        y = gate * tl.sigmoid(SECOND * gate) * (up + 1)
    elif CLAMP == "softcap":
        y = FIRST * _tanh(gate / FIRST) * tl.sigmoid(gate) * SECOND * _tanh(up / SECOND)
    else:
        y = activate(gate, ACTIVATION) * up
    return y


@triton.jit(do_not_specialize=["size"])
def activate_values(
    x: tl.tensor,
    times: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    y = activate(tl.load(x + at, at < size, other=0.0), ACTIVATION)
    if times is not None:
        y *= tl.load(times + at, at < size, other=0.0)
    tl.store(out + at, y, at < size)


def activate_all(x: Tensor, activation: Activation, times: Tensor | None) -> Tensor:
    if times is not None and times.shape != x.shape:
        raise ValueError(f"times has shape {list(times.shape)}, expected {list(x.shape)}")
    x, times = gpu.packed(x, torch.float32), None if times is None else gpu.packed(times, torch.float32)
    out, size = torch.empty_like(x), x.numel()
    gpu.launch(activate_values, (triton.cdiv(size, _BLOCK),), x, times, out, size, activation.value, _BLOCK)
    return out
