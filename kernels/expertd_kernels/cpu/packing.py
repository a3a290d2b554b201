"""What the C++ extension calls on an input that is strided, of another type, or a torch tensor."""

from typing import TYPE_CHECKING, cast

import numpy as np

from expertd_kernels.interface import Array
from expertd_kernels.weights import Host

if TYPE_CHECKING:
    from torch import Tensor


def floats(values: Array) -> Host:
    host = values if isinstance(values, np.ndarray) else cast("Tensor", values).detach().float().numpy()
    return np.require(host, np.float32, ["C", "A"])


def ints(values: Array) -> Host:
    return np.require(
        np.asarray(values).clip(-(2**31), 2**31 - 1), np.int32, ["C", "A"]
    )  # no wrap into range
