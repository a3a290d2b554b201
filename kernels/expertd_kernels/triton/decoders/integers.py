"""Our own int8 and int4, laid out as `expertd_kernels.integers` says. A tile is two runs of one span."""

import triton
import triton.language as tl

from expertd_kernels.triton.decoders.fields import load_as, load_nibbles


@triton.jit
def _scaled(levels: tl.tensor, row: tl.tensor, k: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    span = row + (TYPE.row_items - (TYPE.columns + 511) // 512 * 32) + k // 512 * 32
    bits = load_as(span + 2 * tl.arange(0, 16)[None, None, :], tl.uint16)
    scales = (bits << 16).to(tl.float32, bitcast=True)
    return tl.reshape(levels, (levels.shape[0], 2, 16, 4)) * scales[:, :, :, None]


@triton.jit
def int8(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    run = tl.minimum(k // 64 + tl.arange(0, 2)[None, :, None], (TYPE.columns - 1) // 64)
    return _scaled(load_as(row + run * 64 + tl.arange(0, 64)[None, None, :], tl.int8), row, k, TYPE)


@triton.jit
def int4(row: tl.tensor, k: tl.tensor, codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return _scaled(load_nibbles(row + k // 128 * 64, 64) - 8, row, k, TYPE)
