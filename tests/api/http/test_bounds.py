"""No request, within the limits or past them, grows the front end by much."""

import contextlib
import json
import select
import socket

import httpx
import numpy as np
import pytest

from expertd.api.http.transport import LazyArray, encode, encode_parts
from tests.api.http import loads
from tests.api.http.loads import (
    CHAT,
    COMPLETIONS,
    INFER,
    JSON,
    LANGUAGE,
    MIB,
    TENSORS,
    growth_under,
    together,
)
from tests.support.waiting import wait_for

LIMIT = 200 * MIB


@pytest.fixture(scope="module")
def layer():
    with loads.layer_server() as server:
        yield server.ready()


def check(server, load):
    content = load.content()
    with growth_under(server.front, LIMIT):
        response = server.http.post(load.path, content=content, headers=JSON)
    assert response.status_code == load.status, response.text[:300]
    assert load.cause in response.text[:300]


@pytest.mark.slow
@pytest.mark.parametrize("name", LANGUAGE)
def test_a_costly_body_is_answered_or_refused_cheaply(agent, name):
    check(agent, LANGUAGE[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", TENSORS)
def test_a_bad_tensor_is_refused_cheaply(layer, name):
    check(layer, TENSORS[name])


@pytest.mark.slow
def test_gzip_bombs_take_turns(layer):
    with growth_under(layer.front, LIMIT):
        assert together(layer, 8, INFER, loads.gzip_bomb(), {"Content-Encoding": "gzip"}) == {413}


@pytest.mark.slow
def test_large_bodies_take_turns(agent):
    content = loads.compact(loads.chat(loads.USER | {"content": "a" * 16_000_000}))
    with growth_under(agent.front, LIMIT):
        assert together(agent, 16, CHAT, content, JSON) == {400}


@pytest.mark.slow
def test_a_large_tensor_costs_little_beyond_itself_and_its_json_is_made_as_it_is_read(layer):
    rows = 60 * MIB // 128
    headers, content = loads.large_tensor(1, binary_output=False)
    row = layer.http.post(INFER, content=content, headers=headers).json()["outputs"][0]["data"]
    headers, content = loads.large_tensor(rows, binary_output=False)
    with growth_under(layer.front, LIMIT + 120 * MIB):
        with layer.http.stream("POST", INFER, content=content, headers=headers) as response:
            start = next(response.iter_bytes(2 * MIB)).decode()  # of 300 MiB
        headers, content = loads.large_tensor(rows, binary_output=True)
        binary = layer.http.post(INFER, content=content, headers=headers)
    (output,) = json.loads(start.rpartition(",")[0] + "]}]}")["outputs"]
    assert output["shape"] == [rows, 32] and output["data"][: 32 * 1000] == row * 1000
    values = np.frombuffer(binary.content[int(binary.headers["Inference-Header-Content-Length"]) :], "<f4")
    assert (values.reshape(rows, 32) == row).all()


@pytest.mark.slow
def test_waiting_requests_share_a_budget_that_leaves_room_for_small_ones(scripted):
    body = {"prompt": "hi", "n": 32, "ignore_eos": True, "stream": True, "stop": loads.wide(2_200_000)}
    with growth_under(scripted.front, LIMIT), contextlib.ExitStack() as stack:
        responses = [
            stack.enter_context(scripted.http.stream("POST", COMPLETIONS, json=body))
            for _ in range(30)  # which would hold 250 MiB
        ]
        assert {response.status_code for response in responses} == {200, 429}
        assert b"memory for requests" in responses[-1].read() and responses[-1].headers["Retry-After"]
        assert scripted.http.post("/tokenize", json={"prompt": "hi"}).status_code == 200
    wait_for(lambda: not (router := scripted.router()).running + router.waiting)
    assert scripted.http.post(COMPLETIONS, json=body | {"n": 1, "max_tokens": 1}).status_code == 200


def test_bodies_that_are_only_announced_hold_nothing(scripted):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nContent-Length: {16 * MIB}\r\n\r\n{{"
    with contextlib.ExitStack() as stack:
        address = "127.0.0.1", httpx.URL(scripted.url).port
        silent = [stack.enter_context(socket.create_connection(address)) for _ in range(20)]
        for connection in silent:
            connection.sendall(head.encode())
        chunks = iter([b'{"prompt": "hi", "user": "', b"a" * MIB, b'"}'])  # so it has no length
        assert scripted.http.post("/tokenize", content=chunks, headers=JSON).json()["count"] == 2
        assert not select.select(silent, [], [], 0)[0]  # so it did not wait for their timeouts


def test_json_in_parts_is_the_same_json():
    text = '\N{FOX FACE}"\\' * 50_000

    def content():
        rows = LazyArray(range(1000), lambda n: {"n": [n]})
        return {
            "text": text,
            "rows": rows,
            "none": LazyArray([]),
            "lazy": ({"a": n} for n in (None, 0.5)),
            "": [{}],
        }

    parts = list(encode_parts(content()))
    assert len(parts) > 1 and b"".join(parts) == encode(content())
    assert json.loads(b"".join(parts))["rows"][999] == {"n": [999]}
