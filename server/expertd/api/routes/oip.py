"""The Open Inference Protocol's bodies, with its extension for binary tensors."""

import itertools
import json
import re
import secrets
import zlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, StrictInt, ValidationError

from expertd.api.http.errors import ApiError
from expertd.api.http.transport import (
    MAX_BODY,
    MAX_TENSOR_BODY,
    PART_BYTES,
    Json,
    LazyArray,
    encode,
    encode_parts,
)
from expertd.api.routes.tensor_json import MAX_INPUTS, cut_arrays, read_array
from expertd.rpc import tensors
from expertd_protos import layers_pb2

HEADER_LENGTH = "Inference-Header-Content-Length"
# Triton's clients may send these, which cannot change an answer.
_IGNORED = {"binary_data_output", "priority", "timeout"}
_MAX_HEAD = 256 << 10  # bytes of JSON, apart from the numbers in `data`
_MAX_INFLATION = 1032  # deflate's


class _Named(BaseModel):
    parameters: Json | None = None


class _Input(_Named):
    name: str
    shape: list[StrictInt] = Field(fail_fast=True)
    datatype: str
    data: list[Any] | None = None


class _Output(_Named):
    name: Literal["output"]


class _Body(_Named):
    id: str | None = None
    inputs: list[_Input] = Field(max_length=MAX_INPUTS, fail_fast=True)
    outputs: Annotated[list[_Output], Field(fail_fast=True)] | None = None


class OipRequest(NamedTuple):
    request: layers_pb2.InferRequest
    id: str | None
    binary: bool  # whether the output is sent in binary
    size: int  # of the inputs' data, in bytes


def largest_inflation(size: int, encoding: str | None) -> int:
    """Returns the most that a body of that size can be once it is decoded."""
    return size if encoding in (None, "identity") else min(size * _MAX_INFLATION, MAX_TENSOR_BODY)


def parse(layer: str, content: bytearray, header_length: str | None, encoding: str | None) -> OipRequest:
    content = _inflated(content, encoding)
    if header_length is not None and not (
        re.fullmatch("[0-9]{1,12}", header_length) and int(header_length) <= len(content)
    ):
        raise ApiError(400, f"{HEADER_LENGTH} must be a number up to the body's {len(content)} bytes")
    at = len(content) if header_length is None else int(header_length)
    if at > MAX_BODY:
        raise ApiError(413, f"The JSON is larger than {MAX_BODY >> 20} MiB; send the tensors in binary.")
    head, arrays = cut_arrays(_copy(content, 0, at))
    if len(head) > _MAX_HEAD:
        problem = f"apart from the numbers in data, the JSON may have at most {_MAX_HEAD >> 10} KiB"
        raise ApiError(400, problem, reason="too_many_values")
    try:
        body = _Body.model_validate_json(head)
        parameters = body.parameters or {}
        given = {k: str(v) for k, v in parameters.items() if k not in _IGNORED and v is not None}
        # The seed is fixed here, so that another router would give the same answer.
        request = layers_pb2.InferRequest(
            layer=layer, parameters={"seed": str(secrets.randbits(63)), **given}
        )
        for one in body.inputs:
            at += _add_input(request, one, arrays, content, at)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "the body"
        raise ApiError(400, f"{place}: {first['msg']}", place, reason=first["type"]) from error
    except ValueError as error:
        raise ApiError(400, str(error), reason="invalid_tensor") from error
    if at != len(content):
        raise ApiError(400, f"the body has {len(content) - at} bytes beyond the inputs' binary_data_size")
    own = (body.outputs[0].parameters if body.outputs else None) or {}
    if unknown := own.keys() - {"binary_data"}:
        raise ApiError(400, f"the output parameter {min(unknown)} is not supported")
    binary = bool(own.get("binary_data", parameters.get("binary_data_output")))
    return OipRequest(request, body.id, binary, sum(len(tensor.data) for tensor in request.inputs))


def answer(parsed: OipRequest, tensor: layers_pb2.Tensor) -> tuple[Iterator[bytes], dict[str, str]]:
    """Returns the parts of the response's body, and its headers."""
    output: Json = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
    content: Json = {"model_name": parsed.request.layer, "model_version": "1"}
    content |= ({} if parsed.id is None else {"id": parsed.id}) | {"outputs": [output]}
    if not parsed.binary:
        output["data"] = LazyArray(tensors.decode(tensor).ravel(), float)
        return encode_parts(content), {"content-type": "application/json"}
    data = tensor.data
    output["parameters"] = {"binary_data_size": len(data)}
    head = encode(content)
    rest = (data[at : at + PART_BYTES] for at in range(PART_BYTES, len(data), PART_BYTES))
    lengths = {HEADER_LENGTH: str(len(head)), "content-length": str(len(head) + len(data))}
    return itertools.chain([head + data[:PART_BYTES]], rest), {
        "content-type": "application/octet-stream"
    } | lengths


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


def _add_input(
    request: layers_pb2.InferRequest, given: _Input, arrays: dict[str, bytes], content: bytearray, at: int
) -> int:
    """Returns how many bytes of binary data it took."""
    name, size = given.name, (given.parameters or {}).get("binary_data_size")
    tensors.check_shape(name, given.shape)
    tensors.dtype_of(name, given.datatype)
    if (size is None) == (given.data is None):
        raise ValueError(f"{name} needs either data or binary_data_size")
    if given.data is None:
        if type(size) is not int or not 0 <= size <= len(content) - at:
            raise ValueError(
                f"{name} has binary_data_size {size}, but {len(content) - at} bytes are left in the body"
            )
        data = _copy(content, at, at + size)
    else:
        key = given.data[0] if given.data and isinstance(given.data[0], str) else ""
        array = arrays.pop(key, None) or encode(given.data)
        data = tensors.encode(name, read_array(name, array, given.shape, given.datatype), given.datatype).data
    request.inputs.add(name=name, datatype=given.datatype, shape=given.shape, data=data)
    return size or 0


def _copy(content: bytearray, start: int, end: int) -> bytes:
    return bytes(memoryview(content)[start:end])


def _inflated(content: bytearray, encoding: str | None) -> bytearray:
    if encoding in (None, "identity"):
        return content
    if encoding not in ("gzip", "deflate"):
        raise ApiError(415, f"Content-Encoding {encoding} is not supported; gzip and deflate are")
    inflater, inflated, step = zlib.decompressobj(zlib.MAX_WBITS | 32), bytearray(), 4096
    try:
        for at in range(0, len(content), step):
            inflated += inflater.decompress(content[at : at + step])
            if len(inflated) > MAX_TENSOR_BODY:
                raise ApiError(413, f"The body inflates to more than {MAX_TENSOR_BODY >> 20} MiB.")
            if inflater.eof:
                break
    except zlib.error as error:
        raise ApiError(400, f"the body is not valid {encoding}: {error}") from error
    content.clear()
    return inflated
