"""The Open Inference Protocol's bodies, with its extension for binary tensors."""

import json
import math
import re
import secrets
import zlib
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, StrictInt, ValidationError

from expertd.api.http.errors import ApiError
from expertd.api.http.transport import MAX_BODY, MAX_TENSOR_BODY, encode
from expertd.rpc import tensors
from expertd_protos import layers_pb2

HEADER_LENGTH = "Inference-Header-Content-Length"
# Triton's clients may send these, which cannot change an answer.
_IGNORED = {"binary_data_output", "priority", "timeout"}

Json = dict[str, Any]


class _Named(BaseModel):
    parameters: Json | None = None


class _Input(_Named):
    name: str
    shape: list[StrictInt]
    datatype: str
    data: list[Any] | None = None


class _Output(_Named):
    name: Literal["output"]


class _Body(_Named):
    id: str | None = None
    inputs: list[_Input] = Field(max_length=8)
    outputs: list[_Output] | None = None


class OipRequest(NamedTuple):
    request: layers_pb2.InferRequest
    id: str | None
    binary: bool  # whether the output is sent in binary


def parse(layer: str, content: bytes, header_length: str | None, encoding: str | None) -> OipRequest:
    content = _inflated(content, encoding)
    if header_length is not None and not (
        re.fullmatch("[0-9]{1,12}", header_length) and int(header_length) <= len(content)
    ):
        raise ApiError(400, f"{HEADER_LENGTH} must be a number up to the body's {len(content)} bytes")
    at = len(content) if header_length is None else int(header_length)
    if at > MAX_BODY:
        raise ApiError(413, f"The JSON is larger than {MAX_BODY >> 20} MiB; send the tensors in binary.")
    try:
        body = _Body.model_validate_json(content[:at])
        parameters = body.parameters or {}
        given = {k: str(v) for k, v in parameters.items() if k not in _IGNORED and v is not None}
        # The seed is fixed here, so that another router would give the same answer.
        request = layers_pb2.InferRequest(
            layer=layer, parameters={"seed": str(secrets.randbits(63)), **given}
        )
        for one in body.inputs:
            tensor, at = _tensor(one, content, at)
            request.inputs.append(tensor)
    except ValidationError as error:
        first = error.errors()[0]
        raise ApiError(400, f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}") from error
    except ValueError as error:
        raise ApiError(400, str(error)) from error
    if at != len(content):
        raise ApiError(400, f"the body has {len(content) - at} bytes beyond the inputs' binary_data_size")
    own = (body.outputs[0].parameters if body.outputs else None) or {}
    if unknown := own.keys() - {"binary_data"}:
        raise ApiError(400, f"the output parameter {min(unknown)} is not supported")
    return OipRequest(request, body.id, bool(own.get("binary_data", parameters.get("binary_data_output"))))


def answer(parsed: OipRequest, tensor: layers_pb2.Tensor) -> tuple[bytes, bytes]:
    """Returns the response's JSON, and the binary data that follows it."""
    output: Json = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
    data = tensor.data if parsed.binary else b""
    if parsed.binary:
        output["parameters"] = {"binary_data_size": len(data)}
    else:
        output["data"] = tensors.decode(tensor).ravel().tolist()
    head = {"model_name": parsed.request.layer, "model_version": "1"} | (
        {} if parsed.id is None else {"id": parsed.id}
    )
    return encode(head | {"outputs": [output]}), data


def describe(layer: layers_pb2.Layer) -> Json:
    def port(one: layers_pb2.Port) -> Json:
        return {"name": one.name, "datatype": one.datatype, "shape": list(one.shape)} | (
            {"optional": True} if one.optional else {}
        )

    return {
        "name": layer.name,
        "versions": ["1"],
        "platform": layer.kind,
        "inputs": list(map(port, layer.inputs)),
        "outputs": [port(layer.output)],
        "parameters": {"experts": layer.experts, **json.loads(layer.settings)},
    }


def _tensor(given: _Input, content: bytes, at: int) -> tuple[layers_pb2.Tensor, int]:
    name, size = given.name, (given.parameters or {}).get("binary_data_size")
    tensors.check_shape(name, given.shape)
    dtype = tensors.dtype_of(name, given.datatype)
    if (size is None) == (given.data is None):
        raise ValueError(f"{name} needs either data or binary_data_size")
    if size is not None:
        if type(size) is not int or not 0 <= size <= len(content) - at:
            raise ValueError(
                f"{name} has binary_data_size {size}, but {len(content) - at} bytes are left in the body"
            )
        return layers_pb2.Tensor(
            name=name, datatype=given.datatype, shape=given.shape, data=content[at : at + size]
        ), at + size
    try:
        values = np.array(given.data)
    except ValueError as error:
        raise ValueError(f"the data of {name} is ragged, and so disagrees with its shape") from error
    if values.size != math.prod(given.shape) or (values.ndim > 1 and list(values.shape) != given.shape):
        raise ValueError(f"{name} has shape {given.shape}, but its data has shape {list(values.shape)}")
    fits = values.dtype.kind in {"f": "fiu", "b": "biu"}.get(dtype.kind, "iu") or not values.size
    if not fits or (dtype.kind != "f" and (values.astype(dtype) != values).any()):
        raise ValueError(f"the data of {name} has values that are not of its datatype, {given.datatype}")
    return tensors.encode(name, values.reshape(given.shape), given.datatype), at


def _inflated(content: bytes, encoding: str | None) -> bytes:
    if encoding in (None, "identity"):
        return content
    if encoding not in ("gzip", "deflate"):
        raise ApiError(415, f"Content-Encoding {encoding} is not supported; gzip and deflate are")
    try:
        content = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(content, MAX_TENSOR_BODY + 1)
    except zlib.error as error:
        raise ApiError(400, f"the body is not valid {encoding}: {error}") from error
    if len(content) > MAX_TENSOR_BODY:
        raise ApiError(413, f"The body inflates to more than {MAX_TENSOR_BODY >> 20} MiB.")
    return content
