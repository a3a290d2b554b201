"""Products on FP8 tensor cores. Each row of a tile of inputs is scaled and rounded to E4M3 as it is read."""

import triton
import triton.language as tl

from expertd_kernels.triton import device as gpu

_EMULATED = tl.constexpr(gpu.INTERPRETED)  # the interpreter rounds to E4M3 wrongly


@triton.jit
def rescaled(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """float32 rows whose largest values are in [128, 256), and the powers of two that restore them."""
    x = x.to(tl.float32)
    exponents = tl.maximum((tl.max(tl.abs(x), 1).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 7, 1)
    inverses = (254 - exponents << 23).to(tl.float32, bitcast=True)
    return x * inverses[:, None], (exponents << 23).to(tl.float32, bitcast=True)


@triton.jit
def multiply_float8(x: tl.tensor, weights: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """`x @ (weights * scales).T`, for E4M3 `weights[N, K]` and `scales[N, 1]`.

    The weights are the left operand, since from sm_90 on that must have 64 rows. The product starts from
    zero, since sm_90 accumulates FP8 in fewer bits than float32 has.
    """
    x, x_scales = rescaled(x)
    if _EMULATED:
        exponents = tl.maximum(x.to(tl.int32, bitcast=True) >> 23 & 0xFF, 127 - 6)
        offset = (exponents + 20 << 23 | 1 << 22).to(tl.float32, bitcast=True)  # its last bit is E4M3's
        x, weights = x + offset - offset, weights.to(tl.float32)
    product = tl.dot(weights, tl.trans(x.to(weights.dtype)))
    return tl.trans(product * scales * x_scales[None, :])
