"""Tensors as bytes, by the Open Inference Protocol's names for their types. Row-major and little-endian."""

import math

import numpy as np

from expertd_kernels import Format, Host
from expertd_protos import layers_pb2

_DTYPES = {"BOOL": np.dtype(bool), "BF16": np.dtype("<u2")}
_DTYPES |= {f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)}
_DTYPES |= {
    name.upper(): np.dtype(name) for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")
}
_MAX_DIMENSIONS, _LONGEST = 8, 1 << 28


def dtype_of(name: str, datatype: str) -> np.dtype[np.generic]:
    """The type in which a tensor's values are given. Raises ValueError, as do the others."""
    if datatype not in _DTYPES:
        raise ValueError(f"{name} has datatype {datatype!r}; the datatypes are {', '.join(_DTYPES)}")
    return np.dtype(np.float32) if datatype == "BF16" else _DTYPES[datatype]


def check_shape(name: str, shape: list[int]) -> None:
    if len(shape) > _MAX_DIMENSIONS or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _LONGEST:
        raise ValueError(f"{name} cannot have the shape {shape[:9]}")


def decode(tensor: layers_pb2.Tensor) -> Host:
    name, shape, data = tensor.name, list(tensor.shape), tensor.data
    dtype_of(name, tensor.datatype)
    check_shape(name, shape)
    stored = _DTYPES[tensor.datatype]
    if len(data) != (size := math.prod(shape) * stored.itemsize):
        raise ValueError(f"{name} has shape {shape}, which takes {size} bytes, but its data has {len(data)}")
    if tensor.datatype == "BOOL":
        return np.frombuffer(data, np.uint8).reshape(shape).astype(bool)
    values = np.frombuffer(data, stored).reshape(shape)
    return Format.BFLOAT16.widen(values) if tensor.datatype == "BF16" else values


def encode(name: str, values: Host, datatype: str) -> layers_pb2.Tensor:
    """Rounds to the nearest."""
    with np.errstate(over="ignore"):
        stored = values.astype(dtype_of(name, datatype), copy=False)
    if stored.dtype.kind == "f" and not np.isfinite(stored).all():
        raise ValueError(f"{name} has NaN or infinite values as {datatype}")
    stored = Format.BFLOAT16.narrow(stored) if datatype == "BF16" else stored
    return layers_pb2.Tensor(name=name, datatype=datatype, shape=values.shape, data=stored.tobytes())
