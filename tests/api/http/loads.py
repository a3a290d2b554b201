"""Requests that are as costly as the limits allow, or more so, and a gauge of a process's peak memory."""

import contextlib
import functools
import gzip
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.support.layers import CASES
from tests.support.servers import Server

MIB = 1 << 20
JSON = {"Content-Type": "application/json"}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
INFER = "/v2/models/layer/infer"
USER = {"role": "user", "content": "hi"}


class Load(NamedTuple):
    path: str
    body: Callable[[], object]
    status: int
    cause: str = ""  # part of the response

    def content(self):
        body = self.body()
        return body if isinstance(body, bytes) else compact(body)


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def growth_gauge(process):
    """Returns a function that tells how far the peak of its resident memory is above what it has now."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10

    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    before = peak()
    return lambda: peak() - before


@contextlib.contextmanager
def growth_under(process, limit):
    growth = growth_gauge(process)
    yield
    assert growth() // MIB < limit // MIB


def layer_server():
    case = CASES["scattermoe-mlp"]
    settings = [f"--set={setting}" for setting in case.settings]
    return Server(*case.files, *settings, "--workers=0", "--threads=1")


def together(server, count, path, content, headers):
    """Posts it so many times at once, and returns the statuses. The answers are not kept."""

    def post(_):
        with server.http.stream("POST", path, content=content, headers=headers) as response:
            for _ in response.iter_raw():
                pass
        return response.status_code

    with ThreadPoolExecutor(count) as threads:
        return set(threads.map(post, range(count)))


def wide(characters):
    """One emoji makes Python spend four bytes on each character."""
    return "word " * (characters // 5) + "\N{FOX FACE}"


def keys(count, value=0):
    return {f"k{number}": value for number in range(count)}


def chat(*messages, **more):
    return {"messages": list(messages), "max_tokens": 1, **more}


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def tools(count, schema):
    return [{"type": "function", "function": {"name": f"f{n}", "parameters": schema}} for n in range(count)]


def tensor(**fields):
    return {"inputs": [{"name": "input", "shape": [1, 32], "datatype": "FP32", **fields}]}


def gzip_bomb():
    return gzip.compress(bytes(63 * MIB))


def large_tensor(rows, *, binary_output):
    """Returns the headers and the body of a valid request whose input has `rows` rows of 128 bytes."""
    parts = [
        ("input", 32, "FP32", b"\x00\x00\x00\x3f" * 32),
        ("expert_idxs", 2, "UINT8", b"\x00\x01"),
        ("expert_p", 2, "FP16", b"\x00\x38" * 2),
    ]
    inputs = [
        {"name": name, "shape": [rows, width], "datatype": datatype}
        | {"parameters": {"binary_data_size": rows * len(row)}}
        for name, width, datatype, row in parts
    ]
    head = compact({"inputs": inputs, "parameters": {"binary_data_output": binary_output}})
    return {"Inference-Header-Content-Length": str(len(head))}, head + b"".join(p[3] * rows for p in parts)


OVERLONG = "prompt is too long"
LANGUAGE = {
    "a million unknown keys": Load(CHAT, lambda: chat(USER) | keys(1_000_000), 400, "more than"),
    "as many unknown keys as may be": Load(MESSAGES, lambda: chat(USER) | keys(130_000), 200),
    "millions of numbers": Load(COMPLETIONS, lambda: {"prompt": [0.5] * 4_000_000}, 400, "values"),
    "millions of strings": Load("/tokenize", lambda: {"prompt": "", "x": ["ab"] * 3_000_000}, 400, "strings"),
    "bad messages": Load(CHAT, lambda: chat(*[{"name": 1, "content": 1}] * 60_000), 400, "messages"),
    "bad metadata": Load(RESPONSES, lambda: {"input": "hi", "metadata": keys(130_000, [])}, 400, "metadata"),
    "bad biases": Load(CHAT, lambda: chat(USER, logit_bias=keys(130_000, "")), 400, "logit_bias"),
    "many blocks": Load(
        MESSAGES,
        lambda: chat({"role": "assistant", "content": [{"type": "redacted_thinking"}] * 130_000}, USER),
        200,
    ),
    "a wide chat": Load(CHAT, lambda: chat(USER | {"content": wide(16_700_000)}), 400, OVERLONG),
    "a wide chat that is rendered": Load(
        RESPONSES, lambda: {"input": wide(5_990_000), "x": wide(10_000_000)}, 400, OVERLONG
    ),
    "wide parts": Load(
        MESSAGES,
        lambda: chat(USER | {"content": [{"type": "text", "text": wide(8_300_000)}] * 2}),
        400,
        OVERLONG,
    ),
    "wide arguments": Load(
        MESSAGES,
        lambda: chat(
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": wide(16_700_000)}}],
            }
        ),
        400,
        OVERLONG,
    ),
    "arguments of empty arrays": Load(
        CHAT, lambda: chat(calling("[" + "[]," * 1_900_000 + "0]"), USER), 400, "values"
    ),
    "a schema of empty arrays in a string": Load(
        CHAT, lambda: chat(USER, guided_json='{"a":[' + "[]," * 5_000_000 + "0]}"), 400, "structured_outputs"
    ),
    "a wide schema": Load(CHAT, lambda: chat(USER, tools=tools(1, {"a": wide(16_700_000)})), 400),
    "deep variables": Load(
        CHAT,
        lambda: chat(
            USER, chat_template_kwargs={"a": functools.reduce(lambda x, _: [x], range(50), [0] * 10**5)}
        ),
        400,
        "nested values",
    ),
    "wide metadata": Load(
        RESPONSES,
        lambda: {"input": "hi", "max_output_tokens": 1, "stream": True, "metadata": {"a": wide(16_700_000)}},
        400,
        "metadata",
    ),
    "many long prompts": Load(
        COMPLETIONS, lambda: {"prompt": ["a" * 2900] * 2048, "echo": True}, 400, "in all"
    ),
    "many scored echoes": Load(
        COMPLETIONS,
        lambda: {"prompt": [[5] * 4000] * 32, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0},
        400,
        "fewer",
    ),
    "a million pieces": Load(
        "/tokenize",
        lambda: {"prompt": wide(1_000_000), "with_pieces": True, "return_token_strs": True},
        200,
        '"count":1000004',
    ),
    "a million counted tokens": Load(
        "/v1/messages/count_tokens", lambda: chat(USER | {"content": "\N{FOX FACE}" * 250_000}), 200
    ),
    "a million ids": Load("/detokenize", lambda: {"tokens": [260] * 1_000_000}, 200),
}
TENSORS = {
    "a string among zeros": Load(INFER, lambda: tensor(data=["a" * 10_000] + [0] * 25_000), 400, "datatype"),
    "a million bad sizes": Load(INFER, lambda: tensor(shape=[""] * 1_000_000), 400),
    "bad sizes": Load(INFER, lambda: tensor(shape=[""] * 20_000), 400, "shape"),
    "a million unknown keys": Load(INFER, lambda: {"inputs": [], "parameters": keys(1_000_000)}, 400),
    "a million bad outputs": Load(INFER, lambda: tensor() | {"outputs": [{}] * 1_000_000}, 400),
    "millions of rows": Load(INFER, lambda: tensor(shape=[4_000_000, 1], data=[[0]] * 4_000_000), 400),
    "millions of empty rows": Load(INFER, lambda: tensor(data=[[]] * 5_000_000), 400, "shape"),
    "millions of strings": Load(INFER, lambda: tensor(data=["ab"] * 3_000_000), 400),
}
