"""Tensors in the types that checkpoints store."""

from typing import NamedTuple

import numpy as np

from expertd_kernels import Format, Host

# NumPy has no bfloat16. This stands for it, so that its bits can be sliced and transposed.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
_FORMATS = {BFLOAT16: Format.BFLOAT16, np.dtype("<f2"): Format.FLOAT16}


class StateDict(NamedTuple):
    entry: str  # the keys of the wrappers around it
    tensors: dict[str, Host]


def format_of(values: Host) -> Format:
    """Returns the format in which a tensor is served."""
    return _FORMATS.get(values.dtype, Format.FLOAT32)


def floats(values: Host) -> Host:
    if values.dtype == BFLOAT16:
        return np.asarray(Format.BFLOAT16.widen(values.view("<u2")))
    return values.astype(np.float32)
