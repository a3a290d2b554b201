"""What the kernels need to know of a GPU. Any other device stands for one, under the interpreter."""

from functools import cache

import torch

_H100_MULTIPROCESSORS = 132


@cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _H100_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def has_float8_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
