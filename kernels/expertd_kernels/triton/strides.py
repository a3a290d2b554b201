"""Views that a kernel can read where they lie."""

import torch
from torch import Tensor

from expertd_kernels.triton import device as gpu


def aligned_rows(values: Tensor, dtype: torch.dtype) -> Tensor:
    """As `packed`, but a view whose rows are each aligned is not copied. A kernel takes its strides.

    Triton compiles a kernel for whether a stride is a multiple of 16. Here a row's shape decides that.
    """
    *outer, innermost = values.stride()
    sizes = *outer, values.shape[-1], values.storage_offset() * dtype.itemsize
    if values.dtype is dtype and innermost == 1 and all(size % 16 == 0 for size in sizes):
        return values
    return gpu.packed(values, dtype).flatten().view(values.shape)  # an axis of one may have had any stride
