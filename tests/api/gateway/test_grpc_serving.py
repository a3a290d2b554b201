"""Single layers over gRPC, by NVIDIA's client against a real server."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from tests.api.http.loads import MIB, growth_under
from tests.support.layers import CASES, distance, gather
from tests.support.servers import Command, Server, free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

KEY, QUEUE, SOFT, SCATTER = "sesame", 8, "softmoe-basic", "scattermoe-mlp"
HEADERS = {"authorization": f"Bearer {KEY}"}
METADATA = tuple(HEADERS.items())
INFER = "/inference.GRPCInferenceService/ModelInfer"
DIRECT = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = "--workers=1", "--threads=1", "--grpc-port=0", f"--max-queue={QUEUE}"
    with Server(gather(tmp_path_factory.mktemp("layers")), *options, key=KEY) as server:
        server.address = re.search(r"gRPC (?:on|at) (\S+:\d+)", server.ready().output)[1]
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address, channel_args=DIRECT) as client:
        yield client


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, DIRECT) as channel:
        yield channel


def inputs(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def arrays_of(name):
    return {
        key: one.numpy() for key, one in ({"input": CASES[name].io["input"]} | CASES[name].extras).items()
    }


def raw_request(layer, rows, datatype="FP32"):
    tensor = {"name": "input", "datatype": datatype, "shape": [rows, 32]}
    message = service_pb2.ModelInferRequest(model_name=layer, inputs=[tensor])
    message.raw_input_contents.append(bytes(rows * 128))
    return message.SerializeToString()


@contextlib.contextmanager
def fails(code, cause):
    with pytest.raises((grpc.RpcError, triton.InferenceServerException), match=re.escape(cause)) as caught:
        yield
    assert str(code) in str(caught.value)


def counted(server, status):
    found = re.search(rf'expertd_requests_total{{status="{status}"}} (\S+)', server.http.get("/metrics").text)
    return float(found[1]) if found else 0


@contextlib.contextmanager
def frozen_worker(server):
    worker = psutil.Process(server.sdk.cluster().workers[0].pid)
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def test_health_and_metadata(server, client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(SOFT, headers=HEADERS) and client.is_model_ready(SOFT, "1", HEADERS)
    assert not client.is_model_ready("other", headers=HEADERS) and not client.is_model_ready(
        SOFT, "2", HEADERS
    )
    about = client.get_server_metadata(HEADERS)
    assert (about.name, about.version) == ("expertd", server.http.get("/v2").json()["version"])
    layer, twin = (
        client.get_model_metadata(SCATTER, headers=HEADERS),
        server.http.get(f"/v2/models/{SCATTER}").json(),
    )
    assert (layer.name, layer.platform, layer.versions) == (SCATTER, "scattermoe", ["1"])
    assert [(one.name, one.datatype, one.shape) for one in [*layer.inputs, *layer.outputs]] == [
        (one["name"], one["datatype"], one["shape"]) for one in twin["inputs"] + twin["outputs"]
    ]
    for name in ("other", "", f"{SOFT}/ready", "語" * 10_000):
        with fails(Code.NOT_FOUND, "There is no layer"):
            client.get_model_metadata(name, headers=HEADERS)
    with fails(Code.UNIMPLEMENTED, "not found"):
        client.get_model_config(SOFT, headers=HEADERS)


def test_every_layer_gives_the_bits_that_it_gives_over_http(server, client):
    for name, case in CASES.items():
        result = client.infer(name, inputs(**arrays_of(name)), parameters={"seed": 3}, headers=HEADERS)
        expected = server.sdk.layer(name)(case.io["input"], seed=3, **case.extras)
        assert np.array_equal(result.as_numpy("output"), expected.numpy()), name


def test_the_clients_options_work(server, client):
    x, outputs = arrays_of(SOFT)["input"], [triton.InferRequestedOutput("output")]
    options = {"request_id": "7", "priority": 1, "timeout": 5, "compression_algorithm": "gzip"}
    for values in (x, x.astype(np.float16), x.astype(np.float64), x[:0], np.tile(x, (600, 1, 1))):
        result = client.infer(SOFT, inputs(input=values), "1", outputs, headers=HEADERS, **options)
        assert (result.get_response().id, result.get_response().model_name) == ("7", SOFT)
        assert result.as_numpy("output").tobytes() == server.sdk.layer(SOFT)(values).tobytes()


def test_typed_contents_match_the_library(channel):
    message = service_pb2.ModelInferRequest(model_name=SCATTER)
    for name, array in arrays_of(SCATTER).items():
        datatype = np_to_triton_dtype(array.dtype)
        contents = {f"{datatype.lower()}_contents": array.ravel().tolist()}
        message.inputs.add(name=name, datatype=datatype, shape=array.shape, contents=contents)
    reply = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(message, metadata=METADATA)
    assert distance(triton.InferResult(reply).as_numpy("output"), CASES[SCATTER].io["output"].numpy()) <= 1e-4


def test_the_example(server):
    command = [sys.executable, Path(__file__).parents[3] / "examples/triton_grpc.py", SOFT]
    env = os.environ | {"EXPERTD_API_KEY": KEY}
    printed = subprocess.check_output([*command, f"--address={server.address}"], env=env, text=True)
    y = server.sdk.layer(SOFT)(np.random.default_rng(0).standard_normal((2, 64, 32), np.float32))
    assert printed == f"output (2, 64, 32), of mean {y.mean():.4f} and deviation {y.std():.4f}\n"


def test_errors_name_their_cause(client, channel):
    x = np.ones((1, 32), np.float32)
    for layer, given, options, cause in [
        (SOFT, x.reshape(2, 16), {}, "width is 32"),
        (SOFT, x * np.nan, {}, "NaN"),
        (SOFT, x.astype(np.int32), {}, "datatype INT32"),
        (SOFT, x, {"parameters": {"top_k": 2}}, "no parameter top_k"),
        (SOFT, x, {"outputs": [triton.InferRequestedOutput("y")]}, "outputs.0.name"),
        (SOFT, x, {"outputs": [triton.InferRequestedOutput("output", 3)]}, "classification is not supported"),
        (SCATTER, x, {}, "expert_idxs is missing"),
    ]:
        with fails(Code.INVALID_ARGUMENT, cause):
            client.infer(layer, inputs(input=given), headers=HEADERS, **options)
    with fails(Code.INVALID_ARGUMENT, "takes 256 bytes, but its data has 128"):
        channel.unary_unary(INFER)(raw_request(SOFT, 1, "FP64"), metadata=METADATA)
    with fails(Code.INVALID_ARGUMENT, "The message is not valid"):
        channel.unary_unary(INFER)(b"{}", metadata=METADATA)
    with fails(Code.INVALID_ARGUMENT, "no message"):
        channel.stream_unary(INFER)(iter([]), metadata=METADATA)


def test_the_key_is_checked_before_a_message_is_read(server, client, channel):
    given, before = inputs(**arrays_of(SOFT)), counted(server, 401)
    client.infer(SOFT, given, headers={"x-api-key": KEY})
    for headers in ({}, {"authorization": "Bearer wrong"}):
        for call in (
            lambda headers: client.infer(SOFT, given, headers=headers),
            lambda headers: client.get_server_metadata(headers),
            lambda headers: client.get_model_metadata(SOFT, headers=headers),
            lambda headers: client.is_model_ready(SOFT, headers=headers),
        ):
            with fails(Code.UNAUTHENTICATED, "The API key is missing or wrong"):
                call(headers)
    with growth_under(server.front, 20 * MIB), fails(Code.UNAUTHENTICATED, "API key"):
        channel.unary_unary(INFER)(bytes(60 * MIB))
    assert counted(server, 401) == before + 3


def test_a_call_is_counted_and_logged_without_its_text(server, channel):
    def logged(request_id):
        return wait_for(lambda: re.search(f"request_id={request_id} .*", server.output))[0]

    before, infer = counted(server, 200), channel.unary_unary(INFER)
    _, call = infer.with_call(raw_request(SOFT, 1), metadata=(*METADATA, ("x-request-id", "good")))
    assert ("x-request-id", "good") in call.trailing_metadata() and counted(server, 200) == before + 1
    assert re.search(f"path=/v2/models/{SOFT}/infer status=200 .*protocol=grpc", logged("good"))
    with fails(Code.INVALID_ARGUMENT, "not valid"):
        infer(b"private words", metadata=(*METADATA, ("x-request-id", "bad")))
    assert "status=400" in logged("bad") and "reason=invalid_message" in logged("bad")
    assert "private" not in server.output


def test_grpc_and_http_share_one_queue_and_a_cancelled_call_leaves_it(server, channel):
    infer, message, left = channel.unary_unary(INFER), raw_request(SOFT, 1), counted(server, 499)

    def refused():
        return server.http.post("/v2/models/other/infer").status_code == 429

    with frozen_worker(server):
        calls = [infer.future(message, metadata=METADATA) for _ in range(QUEUE)]
        wait_for(lambda: server.router().running == QUEUE)
        assert refused()
        with fails(Code.RESOURCE_EXHAUSTED, "queue is full"):
            infer(message, metadata=METADATA)
        calls.pop().cancel()
        wait_for(lambda: not refused())
    assert len({call.result() for call in calls}) == 1 and counted(server, 499) == left + 1


def test_three_messages_are_read_at_a_time(client, channel):
    done, given = threading.Event(), inputs(**arrays_of(SOFT))
    infer, message = channel.unary_unary(INFER), raw_request(SOFT, 1)

    def silent_call():
        return channel.stream_unary(INFER).future(iter(done.wait, True), metadata=METADATA)

    def has_to_wait():
        error = infer.future(message, metadata=METADATA, timeout=0.5).exception()
        return error and error.code() == Code.DEADLINE_EXCEEDED

    try:
        silent = [silent_call(), silent_call()]
        infer(message, metadata=METADATA)
        silent.append(silent_call())
        wait_for(has_to_wait)
        assert client.is_server_ready()
        silent.pop().cancel()
        client.infer(SOFT, given, headers=HEADERS)
    finally:
        done.set()


def test_large_and_compressed_messages_are_bounded(server, channel):
    infer = channel.unary_unary(INFER)
    with growth_under(server.front, 100 * MIB):
        for compression in (None, grpc.Compression.Gzip):
            with fails(Code.RESOURCE_EXHAUSTED, "message larger than max"):
                infer(bytes(65 * MIB), metadata=METADATA, compression=compression)
    empty_inputs = b"\x2a\x00" * (31 * MIB)
    with growth_under(server.front, len(empty_inputs) + 200 * MIB), fails(Code.INVALID_ARGUMENT, "fields"):
        infer(empty_inputs, metadata=METADATA)


def test_a_taken_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        options = (
            "--port=0",
            f"--grpc-port={port}",
            f"--router=127.0.0.1:{free_port()}",
            "--log-level=warning",
        )
        with Command("api", *options) as command:
            assert command.failure() == f"error: cannot listen on 127.0.0.1:{port}: Address already in use\n"


def test_sigterm_lets_an_open_call_finish(server, client, channel):
    """It comes last, since it stops the server."""

    def closed():
        try:
            return not client.is_server_live()
        except triton.InferenceServerException:
            return True

    infer, message = channel.unary_unary(INFER), raw_request(SOFT, 1)
    expected = infer(message, metadata=METADATA)
    with frozen_worker(server):
        call = infer.future(message, metadata=METADATA)
        wait_for(lambda: server.router().running)
        server.process.terminate()
        wait_for(closed)
        assert not call.done()
    assert call.result() == expected
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.output, server.output
