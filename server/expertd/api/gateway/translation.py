"""Turns gRPC messages into the requests of the /v2 routes, and their answers back into messages."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError, Message

from expertd.api.gateway.wire_fields import cut_fields, field_prefix
from expertd.api.http.errors import ApiError
from expertd.api.http.transport import Json, encode
from expertd.api.routes.tensor_json import MAX_INPUTS
from expertd.rpc import tensors
from expertd_protos.oip_pb2 import (
    InferParameter,
    InferTensor,
    InferTensorContents,
    ModelInferRequest,
    ModelInferResponse,
    ModelRequest,
)

M = TypeVar("M", bound=Message)
_MAX_DESCRIPTION = 64 << 10  # of a message, without its tensors' values
_MAX_PARSED_CONTENTS = 4 << 20  # typed contents beyond this must be packed floats, which need no parsing
_FLOATS = {"FP32": "fp32_contents", "FP64": "fp64_contents"}
_CONTENTS = _FLOATS | {"BOOL": "bool_contents", "INT64": "int64_contents", "UINT64": "uint64_contents"}
_CONTENTS |= {f"{kind}{bits}": f"{kind.lower()}_contents" for kind in ("INT", "UINT") for bits in (8, 16, 32)}


class BinaryRequest(NamedTuple):
    """An inference request in the protocol's binary form for HTTP."""

    path: str
    head: bytes  # JSON
    data: list[memoryview]  # the inputs' bytes, which follow it


def model_path(message: bytes) -> str:
    request = _parse(ModelRequest, [memoryview(message)])
    return f"/v2/models/{request.name}/versions/{request.version or 1}"


def binary_request(message: bytes) -> BinaryRequest:
    """The routes check the request. This refuses only what their form cannot say."""
    inputs_field, raw_field = (
        ModelInferRequest.INPUTS_FIELD_NUMBER,
        ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER,
    )
    rest, cut = _cut(memoryview(message), inputs_field, raw_field)
    request, raw = _parse(ModelInferRequest, rest), cut[raw_field]
    if (count := len(cut[inputs_field])) > MAX_INPUTS:
        raise _malformed(f"it has {count} inputs, and may have at most {MAX_INPUTS}")
    if raw and len(raw) != count:
        raise _malformed(f"it has {count} inputs, but {len(raw)} raw_input_contents")
    inputs: list[Json] = []
    data: list[memoryview] = []
    allowance = _MAX_PARSED_CONTENTS
    for index, encoded in enumerate(cut[inputs_field]):
        rest, own = _cut(encoded, InferTensor.CONTENTS_FIELD_NUMBER)
        tensor, contents = _parse(InferTensor, rest), own[InferTensor.CONTENTS_FIELD_NUMBER]
        size = sum(map(len, contents))
        if raw and size:
            raise _malformed(f"{tensor.name} has contents, though there are raw_input_contents")
        if raw:
            parts = [raw[index]]
        elif size <= allowance:
            parts = [_parsed_values(tensor, contents)]
            allowance -= size
        else:
            parts = _packed_floats(tensor, contents)
        parameters = _values(tensor.parameters) | {"binary_data_size": sum(map(len, parts))}
        inputs.append(_described(tensor) | {"parameters": parameters})
        data += parts
    outputs = [
        {"name": output.name, "parameters": _values(output.parameters) | {"binary_data": True}}
        for output in request.outputs
    ]
    parameters = _values(request.parameters) | {"binary_data_output": True}
    head = encode({"id": request.id, "parameters": parameters, "inputs": inputs, "outputs": outputs})
    version = f"/versions/{request.model_version}" if request.model_version else ""
    return BinaryRequest(f"/v2/models/{request.model_name}{version}/infer", head, data)


def infer_response(parts: list[bytes], head_length: int) -> bytes:
    """Takes the binary answer of the route, and empties `parts`. The tensor is copied once."""
    first = bytearray()
    while len(first) < head_length:
        first += parts.pop(0)
    head = json.loads(first[:head_length])
    size = head["outputs"][0].pop("parameters")["binary_data_size"]
    prefix = field_prefix(ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, size)
    message = b"".join([as_message(ModelInferResponse, head), prefix, first[head_length:], *parts])
    parts.clear()
    return message


def as_message(kind: type[Message], content: Json) -> bytes:
    return ParseDict(content, kind(), ignore_unknown_fields=True).SerializeToString()


def _parsed_values(tensor: InferTensor, contents: Sequence[memoryview]) -> memoryview:
    field = _contents_field(tensor)
    given = _parse(InferTensorContents, contents, _MAX_PARSED_CONTENTS)
    for other, _ in given.ListFields():
        if other.name != field:
            raise _bad_tensor(f"{tensor.name} has datatype {tensor.datatype}, so {field}, not {other.name}")
    dtype = tensors.dtype_of(tensor.name, tensor.datatype)
    wide = np.array(getattr(given, field), np.int64 if field in ("int_contents", "uint_contents") else dtype)
    values = wide.astype(dtype, copy=False)
    if values is not wide and (values != wide).any():
        raise _bad_tensor(
            f"the data of {tensor.name} has values that are not of its datatype, {tensor.datatype}"
        )
    return values.view(np.uint8).data


def _packed_floats(tensor: InferTensor, contents: Sequence[memoryview]) -> list[memoryview]:
    """On the wire, these are already little-endian and in order."""
    number = InferTensorContents.DESCRIPTOR.fields_by_name[_contents_field(tensor)].number
    if tensor.datatype in _FLOATS and len(contents) == 1:
        with contextlib.suppress(DecodeError):
            rest, cut = cut_fields(contents[0], number)
            if not rest:
                return cut[number]
    limit = _MAX_PARSED_CONTENTS >> 20
    raise ApiError(413, f"Contents other than packed floats may take {limit} MiB; send raw_input_contents.")


def _contents_field(tensor: InferTensor) -> str:
    try:
        tensors.dtype_of(tensor.name, tensor.datatype)
    except ValueError as error:
        raise _bad_tensor(str(error)) from None
    if tensor.datatype not in _CONTENTS:
        raise _bad_tensor(f"{tensor.name} has datatype {tensor.datatype}, which needs raw_input_contents")
    return _CONTENTS[tensor.datatype]


def _described(tensor: InferTensor) -> Json:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}


def _values(parameters: Mapping[str, InferParameter]) -> Json:
    return {name: value for name, one in parameters.items() for _, value in one.ListFields()}


def _cut(message: memoryview, *numbers: int) -> tuple[list[memoryview], dict[int, list[memoryview]]]:
    try:
        return cut_fields(message, *numbers)
    except DecodeError as error:
        raise _malformed(str(error)) from None


def _parse(kind: type[M], parts: Sequence[memoryview], limit: int = _MAX_DESCRIPTION) -> M:
    if sum(map(len, parts)) > limit:
        raise _malformed(f"its names, shapes and parameters take more than {limit >> 10} KiB")
    try:
        return kind.FromString(b"".join(parts))
    except DecodeError:
        raise _malformed("protobuf cannot decode it") from None


def _malformed(problem: str) -> ApiError:
    return ApiError(400, f"The message is not valid: {problem}.", reason="invalid_message")


def _bad_tensor(problem: str) -> ApiError:
    return ApiError(400, problem, reason="invalid_tensor")
