"""Recurrent mixers. A program of the scan keeps some columns of one head's state in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.interface import Convolution, Scan, SlotBatch
from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.activations import activate
from expertd_kernels.triton.attention import sequence_of

_CHANNELS, _COLUMNS = 512, 32  # of one program


@triton.jit
def _input_at(
    x: tl.tensor,
    past: tl.tensor,
    row: tl.tensor,
    has_past: tl.tensor,
    real: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """`row` counts from the sequence's first in this step, which is at `x`. `past` is where its slot ends."""
    fresh = tl.load(x + row * CHANNELS, real & (row >= 0), other=0.0)
    return fresh + tl.load(past + row * CHANNELS, real & (row < 0) & has_past, other=0.0)


@triton.jit(do_not_specialize=["sequences"])
def convolve_tokens(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    state: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    sequences: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    HISTORY: tl.constexpr = (TAPS - 1) * DILATION
    sequence = sequence_of(tl.program_id(0), starts, sequences, 1, 1, 0)
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, source = tl.load(starts + sequence).to(tl.int64), tl.load(sources + sequence).to(tl.int64)
    real, row = channels < CHANNELS, token - start
    first, past = x + start * CHANNELS + channels, state + (source + 1) * HISTORY * CHANNELS + channels
    y = tl.zeros((BLOCK,), tl.float32)
    if bias is not None:
        y += tl.load(bias + channels, real, other=0.0)
    for tap in tl.static_range(TAPS):
        inputs = _input_at(first, past, row - HISTORY + tap * DILATION, source >= 0, real, CHANNELS)
        y += inputs * tl.load(weight + tap * CHANNELS + channels, real, other=0.0)
    tl.store(out + token * CHANNELS + channels, activate(y, ACTIVATION), real)
    target = tl.load(targets + token).to(tl.int64)
    if target >= 0:
        for kept in tl.static_range(HISTORY):
            inputs = _input_at(first, past, row - HISTORY + 1 + kept, source >= 0, real, CHANNELS)
            tl.store(state + (target * HISTORY + kept) * CHANNELS + channels, inputs, real)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))  # since 1 + small would round it away
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def scan_heads(
    x: tl.tensor,
    steps: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    state: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DELTA: tl.constexpr,
    TILED: tl.constexpr,
    SLOT: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    sequence, head = tl.program_id(0), tl.program_id(1)
    dims, columns = tl.arange(0, PADDED), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    real = (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :]
    cells = state + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    source = tl.load(sources + sequence).to(tl.int64)
    memory = tl.load(cells + source * SLOT, real & (source >= 0), other=0.0)
    own_key = (head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)) * KEY_DIM + dims
    rate, bias = tl.load(rates + head), tl.load(step_bias + head)
    for token in range(tl.load(starts + sequence), tl.load(starts + sequence + 1)):
        row = x + tl.cast(token, tl.int64) * (2 * KEYS + VALUES)
        q = tl.load(row + (0 if DELTA else VALUES + KEYS) + own_key, dims < KEY_DIM, other=0.0)
        k = tl.load(row + (KEYS if DELTA else VALUES) + own_key, dims < KEY_DIM, other=0.0)
        v = tl.load(
            row + (2 * KEYS if DELTA else 0) + head * VALUE_DIM + columns, columns < VALUE_DIM, other=0.0
        )
        step = _softplus(tl.load(steps + (2 * token + 1 if DELTA else token) * HEADS + head) + bias)
        memory *= tl.exp(rate * step)
        if DELTA:
            q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_DIM)
            k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
            beta = 1 / (1 + tl.exp(-tl.load(steps + 2 * token * HEADS + head)))
            written = beta * (v - tl.sum(memory * k[:, None], 0))
        else:
            written = step * v
        memory += k[:, None] * written[None, :]
        y = tl.sum(memory * q[:, None], 0)
        if skip is not None:
            y += tl.load(skip + head) * v
        tl.store(out + tl.cast(token, tl.int64) * VALUES + head * VALUE_DIM + columns, y, columns < VALUE_DIM)
        target = tl.load(targets + token).to(tl.int64)
        if target >= 0:
            tl.store(cells + target * SLOT, memory, real)


def _checked(state: Tensor, size: int, slots: SlotBatch[Tensor], tokens: int) -> list[Tensor]:
    """The kernels' arguments from `state` to `targets`."""
    if state.shape[1] != size or len(slots.targets) != tokens or len(slots.starts) != len(slots.sources) + 1:
        raise ValueError("the state or its slots do not fit these rows")
    return [state, *(gpu.packed(part, torch.int32) for part in slots)]


def convolve(x: Tensor, convolution: Convolution[Tensor], state: Tensor, slots: SlotBatch[Tensor]) -> Tensor:
    (weight, bias, dilation, activation), (tokens, channels) = convolution, x.shape
    if weight.shape[1] != channels:
        raise ValueError(f"the weights have {weight.shape[1]} channels, and the rows {channels}")
    where = _checked(state, (len(weight) - 1) * dilation * channels, slots, tokens)
    x, weight = gpu.packed(x, torch.float32), gpu.packed(weight, torch.float32)
    out, sizes = torch.empty_like(x), (channels, len(weight), dilation, activation.value, _CHANNELS)
    grid = tokens, triton.cdiv(channels, _CHANNELS)
    gpu.launch(convolve_tokens, grid, x, weight, bias, out, *where, len(slots.sources), *sizes)
    return out


def scan(x: Tensor, steps: Tensor, scan: Scan[Tensor], state: Tensor, slots: SlotBatch[Tensor]) -> Tensor:
    (shape, *vectors), tokens = scan, len(x)
    if x.shape[1] != shape.channels or steps.shape != (tokens, shape.heads * (2 if shape.delta else 1)):
        raise ValueError(f"x {tuple(x.shape)} and its steps do not fit {shape}")
    where = _checked(state, shape.slot_size, slots, tokens)
    x, steps = gpu.packed(x, torch.float32), gpu.packed(steps, torch.float32)
    out = x.new_empty(tokens, shape.heads * shape.value_dim)
    sizes = *shape, shape.slot_size, triton.next_power_of_2(shape.key_dim), _COLUMNS
    grid = len(slots.sources), shape.heads, triton.cdiv(shape.value_dim, _COLUMNS)
    gpu.launch(scan_heads, grid, x, steps, *vectors, out, *where, *sizes)
    return out
