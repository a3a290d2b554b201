"""gRPC messages to and from the binary form of /v2. The other side of each is tritonclient's definition."""

import json
import random
import tracemalloc

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as theirs

from expertd.api.gateway.translation import binary_request, infer_response
from expertd.api.gateway.wire_fields import field_prefix
from expertd.api.http.errors import ApiError
from expertd_protos import oip_pb2 as ours

MIB = 1 << 20


def request(*raw, **tensor):
    inputs = [{"name": "input", "datatype": "FP32", "shape": [2]} | tensor]
    return theirs.ModelInferRequest(
        model_name="a/b", inputs=inputs, raw_input_contents=raw
    ).SerializeToString()


def nested(number, payload):
    return field_prefix(number, len(payload)) + payload


def test_our_messages_have_the_protocols_fields_under_names_of_their_own():
    def check(own, other):
        for field in own.fields:
            twin = other.fields_by_number[field.number]
            assert (field.name, field.type, field.is_repeated) == (twin.name, twin.type, twin.is_repeated)
            if field.message_type and twin.message_type.name != "TensorMetadata":
                check(field.message_type, twin.message_type)

    twins = {"ReadyResponse": ["ServerReadyResponse", "ModelReadyResponse"], "InferTensor": []}
    twins |= {"ModelRequest": ["ModelReadyRequest", "ModelMetadataRequest"], "InferRequestedOutput": []}
    for name, own in ours.DESCRIPTOR.message_types_by_name.items():
        for twin in twins.get(name, [name]):
            check(own, theirs.DESCRIPTOR.message_types_by_name[twin])
    assert ours.DESCRIPTOR.package != theirs.DESCRIPTOR.package


@pytest.mark.parametrize(
    ("datatype", "field", "values", "dtype"),
    [
        ("BOOL", "bool", [True, False], bool),
        ("INT8", "int", [-128, 127], "i1"),
        ("INT32", "int", [-(2**31), 5], "<i4"),
        ("INT64", "int64", [-(2**63), 2**63 - 1], "<i8"),
        ("UINT16", "uint", [0, 65535], "<u2"),
        ("UINT32", "uint", [0, 2**32 - 1], "<u4"),
        ("UINT64", "uint64", [0, 2**64 - 1], "<u8"),
        ("FP32", "fp32", [], "<f4"),
        ("FP32", "fp32", [0.1, -3e38], "<f4"),
        ("FP64", "fp64", [0.1, 1e300], "<f8"),
        ("FP32", "fp32", [0.1, 7] * 550_000, "<f4"),
        ("FP64", "fp64", [0.1, 7] * 275_000, "<f8"),
    ],
)
def test_typed_contents_become_the_bytes_of_raw_ones(datatype, field, values, dtype):
    expected = np.array(values, dtype).tobytes()
    typed = binary_request(request(datatype=datatype, contents={f"{field}_contents": values}))
    raw = binary_request(request(expected, datatype=datatype))
    assert typed.head == raw.head and b"".join(typed.data) == b"".join(raw.data) == expected


REFUSED = {
    "not protobuf": (lambda: b"{}", 400, "wire type"),
    "cut short": (lambda: request(bytes(8))[:-1], 400, "past its end"),
    "not UTF-8": (lambda: nested(1, b"\xff"), 400, "cannot decode"),
    "both forms": (lambda: request(bytes(8), contents={"fp32_contents": [1]}), 400, "though there are raw"),
    "a spare tensor": (lambda: request(b"", b""), 400, "1 inputs, but 2 raw"),
    "the wrong field": (
        lambda: request(contents={"fp64_contents": [1, 2]}),
        400,
        "so fp32_contents, not fp64",
    ),
    "typed halves": (lambda: request(datatype="FP16"), 400, "needs raw_input_contents"),
    "strings": (
        lambda: request(datatype="BYTES", contents={"bytes_contents": [b"a"]}),
        400,
        "datatype 'BYTES'",
    ),
    "overflow": (
        lambda: request(datatype="INT8", contents={"int_contents": [128]}),
        400,
        "not of its datatype",
    ),
    "nine inputs": (lambda: nested(5, b"") * 9, 400, "at most 8"),
    "millions of inputs": (lambda: nested(5, b"") * 4 * MIB, 400, "256 fields"),
    "millions of sizes": (lambda: nested(5, nested(3, bytes(8 * MIB))), 400, "64 KiB"),
    "millions of parameters": (lambda: nested(6, nested(2, b"") * 4 * MIB), 400, "64 KiB"),
    "millions of integers": (
        lambda: nested(5, nested(2, b"INT64") + nested(5, nested(3, bytes(8 * MIB)))),
        413,
        "send raw_input_contents",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_message_is_refused_with_its_cause(name):
    message, status, cause = REFUSED[name]
    with pytest.raises(ApiError, match=cause) as refusal:
        binary_request(message())
    assert refusal.value.status == status


def test_raw_contents_are_not_copied():
    message = request(bytes(8 * MIB))
    tracemalloc.start()
    try:
        binary_request(message)
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


def test_a_damaged_message_is_refused_or_read_as_protobuf_reads_it():
    draws, accepted = random.Random(0), 0
    parameters = {"seed": {"int64_param": 7}, "c": {"double_param": 0.5}}
    more = theirs.ModelInferRequest(id="7", parameters=parameters, outputs=[{"name": "output"}])
    seeds = [request(bytes(range(8))), request(datatype="INT16", contents={"int_contents": [-3, 300]})]
    for _ in range(4000):
        message = bytearray(draws.choice(seeds) + more.SerializeToString())
        for _ in range(draws.randint(1, 3)):
            at = draws.randrange(len(message))
            message[at : at + draws.choice([0, 1, 1, 1, 4])] = draws.randbytes(draws.choice([0, 1, 1, 1, 2]))
        try:
            _, head, data = binary_request(bytes(message))
        except ApiError as error:
            assert error.status == 400
            continue
        try:
            whole = ours.ModelInferRequest.FromString(bytes(message))
        except DecodeError:
            pytest.fail(f"protobuf refuses {message}")
        inputs = [(one["name"], one["datatype"], one["shape"]) for one in json.loads(head)["inputs"]]
        assert inputs == [(one.name, one.datatype, list(one.shape)) for one in whole.inputs]
        assert not whole.raw_input_contents or data == list(whole.raw_input_contents)
        accepted += 1
    assert accepted > 300


@pytest.mark.parametrize("size", [0, 127, 128, 20_000])
def test_an_answer_is_the_same_however_its_parts_are_split(size):
    output, data = {"name": "output", "datatype": "UINT8", "shape": [size]}, random.Random(0).randbytes(size)
    head = json.dumps({"id": "7", "outputs": [output | {"parameters": {"binary_data_size": size}}]}).encode()
    expected = theirs.ModelInferResponse(id="7", outputs=[output], raw_output_contents=[data])
    for cut in (5, len(head), len(head) + 3):
        parts = [(head + data)[:cut], (head + data)[cut:]]
        assert theirs.ModelInferResponse.FromString(infer_response(parts, len(head))) == expected
