"""What the C++ extension calls on an input that is strided, of another type, or a torch tensor."""

import numpy as np

from expertd_kernels.interface import Array
from expertd_kernels.weights import Host


def floats(values: Array) -> Host:
    if not isinstance(values, np.ndarray):
        values = values.detach().float().numpy()
    return np.require(values, np.float32, ["C", "A"])


def ints(values: Array) -> Host:
    return np.require(
        np.asarray(values).clip(-(2**31), 2**31 - 1), np.int32, ["C", "A"]
    )  # no wrap into range
