"""A layer's rows, ids and weights in one run of memory, so that they cross to another GPU as one message."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.on_device import RowFrame, frame_parts
from expertd_kernels.triton import device as gpu
from expertd_kernels.weights import Format

_BLOCK = 1024


def frame(memory: Tensor, rows: int, width: int, top_k: int, format: Format) -> RowFrame[Tensor]:
    sizes = frame_parts(rows, width, top_k, format)
    whole = memory.view(-1)[: sum(sizes)]
    x, ids, weights = (
        part.view(dtype)[: rows * columns].view(rows, columns)
        for part, dtype, columns in zip(
            whole.split(sizes),
            (gpu.DTYPES[format], torch.int32, torch.float32),
            (width, top_k, top_k),
            strict=True,
        )
    )
    return RowFrame(whole, x, ids, weights)


@triton.jit(do_not_specialize=["values", "pairs"])
def pack_frame(
    x: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    frame_x: tl.tensor,
    frame_ids: tl.tensor,
    frame_weights: tl.tensor,
    values: tl.tensor,
    pairs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rounded = gpu.rounded(tl.load(x + at, at < values, other=0.0), frame_x.dtype.element_ty)
    tl.store(frame_x + at, rounded, at < values)
    tl.store(frame_ids + at, tl.load(ids + at, at < pairs), at < pairs)
    tl.store(frame_weights + at, tl.load(weights + at, at < pairs), at < pairs)


def pack(x: Tensor, ids: Tensor, weights: Tensor, frame: RowFrame[Tensor]) -> None:
    if (x.shape, ids.shape, weights.shape) != (frame.x.shape, frame.ids.shape, frame.weights.shape):
        raise ValueError("the rows, ids and weights do not fit the frame")
    inputs = gpu.packed(x, torch.float32), gpu.packed(ids, torch.int32), gpu.packed(weights, torch.float32)
    counts = x.numel(), ids.numel()
    gpu.launch(pack_frame, (triton.cdiv(max(counts), _BLOCK),), *inputs, *frame[1:], *counts, _BLOCK)
