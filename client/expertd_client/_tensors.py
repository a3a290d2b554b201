"""Tensors in the Open Inference Protocol's binary form. NumPy and torch are used only if handed in."""

import json
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import httpx

HEADER_LENGTH = "Inference-Header-Content-Length"
_DATATYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64", "bool": "BOOL"}


class Encoded(NamedTuple):
    content: bytes
    headers: dict[str, str]


def is_torch(values: object) -> bool:
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def encode(inputs: Mapping[str, Any], parameters: Mapping[str, Any]) -> Encoded:
    described, parts = [], []
    for name, values in inputs.items():
        if values is not None:
            dtype, shape, data = _packed(name, values)
            datatype = _DATATYPES.get(dtype, dtype.upper())
            size = {"binary_data_size": len(data)}
            described.append({"name": name, "shape": shape, "datatype": datatype, "parameters": size})
            parts.append(data)
    head = json.dumps(
        {"inputs": described, "parameters": {**parameters, "binary_data_output": True}},
        default=lambda number: number.item(),
    ).encode()
    return Encoded(
        b"".join([head, *parts]), {HEADER_LENGTH: str(len(head)), "Content-Type": "application/octet-stream"}
    )


def decode(response: httpx.Response, like: Any) -> Any:
    """The output, as the same kind of array, with the same dtype and on the same device."""
    at = int(response.headers[HEADER_LENGTH])
    shape = json.loads(response.content[:at])["outputs"][0]["shape"]
    data = bytearray(memoryview(response.content)[at:])
    if not is_torch(like):
        flat = sys.modules["numpy"].frombuffer(data, like.dtype.newbyteorder("<"))
        return flat.reshape(shape).astype(like.dtype, copy=False)
    if not data:
        return like.new_empty(shape)
    return sys.modules["torch"].frombuffer(data, dtype=like.dtype).view(shape).to(like.device)


def _packed(name: str, values: Any) -> tuple[str, list[int], Any]:
    if is_torch(values):
        torch = sys.modules["torch"]
        flat = torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values.detach()).view(-1)
        dtype = str(values.dtype).removeprefix("torch.")
        return dtype, list(values.shape), flat.view(torch.uint8).numpy().data
    if "numpy" in sys.modules and isinstance(values, sys.modules["numpy"].ndarray):
        little_endian = values.astype(values.dtype.newbyteorder("<"), copy=False)
        return values.dtype.name, list(values.shape), little_endian.tobytes()
    raise TypeError(f"{name} must be a NumPy array or a torch tensor, not {type(values).__name__}")
