"""A decode step's weighted sum of its experts' outputs, and of the sums that other workers have sent."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.triton import device as gpu

_ROWS, _COLUMNS = 16, 128  # that a program reads at once
_VARYING = [
    "weights",
    "sums",
    "out",
    "top_k",
    "parts",
    "workers",
    "worker_stride",
    "row_stride",
    "accumulate",
]


@triton.jit(do_not_specialize=_VARYING)
def sum_rows(
    outputs: tl.tensor,
    weights: tl.tensor,
    top_k: tl.tensor,
    parts: tl.tensor,
    sums: tl.tensor,
    workers: tl.tensor,
    worker_stride: tl.tensor,
    row_stride: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    accumulate: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real, at = columns < WIDTH, out + token * WIDTH + columns
    before = tl.load(at, real & (accumulate != 0), other=0.0).to(tl.float32)
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, top_k * parts, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        exists = rows < top_k * parts
        weight = tl.load(weights + token * top_k + rows // parts, exists, other=0.0)
        y += weight * tl.load(
            outputs + (token * top_k * parts + rows) * WIDTH + columns, exists & real, other=0.0
        )
    for first in range(0, workers, ROWS):
        senders = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        theirs = sums + senders * worker_stride + token * row_stride + columns
        y += tl.load(theirs, (senders < workers) & real, other=0.0).to(tl.float32)
    tl.store(at, gpu.rounded(before + scale * tl.sum(y, 0), out.dtype.element_ty), real)


def sum_experts(
    outputs: Tensor | None, weights: Tensor, sums: Tensor | None, into: Tensor | None, scale: float
) -> Tensor:
    given = [part for part in (outputs, sums) if part is not None]
    if not given:
        raise ValueError("there is nothing to sum")
    shape = len(weights), given[0].shape[-1]
    if (
        (outputs is not None and outputs.shape[:2] != weights.shape)
        or (sums is not None and sums.shape[1:] != shape)
        or (into is not None and into.shape != shape)
    ):
        raise ValueError("the outputs, weights and sums do not fit each other")
    if into is not None and not into.is_contiguous():
        return into.add_(sum_experts(outputs, weights, sums, None, scale))
    # What is absent has no rows, so that one compiled kernel serves every case.
    unused = weights.new_empty((1, 1, 1), dtype=torch.float32)
    own = unused, unused, 0, 1
    if outputs is not None:
        own = (
            gpu.packed(outputs, torch.float32),
            weights.float().contiguous(),
            outputs.shape[1],
            outputs.shape[2],
        )
    others = (unused, 0, 0, 0)
    if sums is not None:
        sums = sums if sums.stride(2) == 1 else sums.contiguous()
        others = sums, len(sums), sums.stride(0), sums.stride(1)
    out = unused.new_empty(shape) if into is None else into
    grid = shape[0], triton.cdiv(shape[1], _COLUMNS)
    result = out, float(scale), int(into is not None)
    gpu.launch(sum_rows, grid, *own, *others, *result, shape[1], _ROWS, _COLUMNS)
    return out
