"""Seeded fuzzing of /v2's bodies, against the standard JSON parser and NumPy. FUZZ_ROUNDS makes it longer."""

import gzip
import json
import os
import random
import re
import tracemalloc

import numpy as np
import pytest

from expertd.api.http.errors import ApiError
from expertd.api.routes import oip, tensor_json
from expertd.rpc import tensors

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100)) * 15
DATATYPES = ["FP32", "FP64", "FP16", "BF16", "INT8", "INT64", "UINT8", "UINT64", "BOOL"]
ODD = [
    *'[],:{}"\\ -.0\0\u00e9',
    *("[]", "[[", "]]", "],[", "null", "true", '"a"', "1e999", "NaN", "0.5", "-1", "256", "9" * 5000),
    *(str(2**bits) for bits in (27, 31, 63, 64)),
    *('"data":[1],', r'"d\u0061ta"', r'"\ud800"', '"parameters":{"binary_data_size":4},', "[" * 2000),
]


def valid_body(draw):
    inputs, binary = [], b""
    for name in ["input", 'x"data":[1]'][: draw.randint(1, 2)]:
        shape, datatype = draw.choices([0, 1, 1, 2, 3, 3], k=draw.randint(1, 3)), draw.choice(DATATYPES)
        values = np.array(draw.choices(range(100), k=int(np.prod(shape)))).reshape(shape)
        values = values.astype(tensors.dtype_of(name, datatype))
        inputs.append({"name": name, "shape": shape, "datatype": datatype})
        if draw.random() < 0.3:
            binary += (data := tensors.encode(name, values, datatype).data)
            inputs[-1]["parameters"] = {"binary_data_size": len(data)}
        else:
            nested = all(shape[:-1]) and draw.random() < 0.6
            inputs[-1]["data"] = (values if nested else values.ravel()).tolist()
        inputs[-1] = dict(draw.sample(list(inputs[-1].items()), len(inputs[-1])))
    return json.dumps({"inputs": inputs, "parameters": {"seed": 1}}, indent=draw.choice([None, 1])), binary


def expected_inputs(head, binary):
    """Raises unless the body is sound."""
    for given in json.loads(head)["inputs"]:
        if given.get("data") is None:
            size = given["parameters"]["binary_data_size"]
            data, binary = binary[:size], binary[size:]
        else:
            values = np.array(given["data"])
            assert values.ndim == 1 or list(values.shape) == given["shape"]
            data = tensors.encode("", values.reshape(given["shape"]), given["datatype"]).data
        yield given["name"], given["shape"], data


def parsed_inputs(content, length, encoding):
    inputs = oip.parse("layer", bytearray(content), length, encoding).request.inputs
    return [(one.name, list(one.shape), one.data) for one in inputs]


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(tensor_json, "_SLICE", 7)


def test_a_valid_body_gives_what_numpy_does():
    draw = random.Random(0)
    for _ in range(ROUNDS // 3):
        head, binary = valid_body(draw)
        content = head.encode() + binary
        assert parsed_inputs(content, str(len(head)), None) == list(expected_inputs(head, binary)), head


@pytest.mark.filterwarnings("error")
def test_a_mangled_body_is_refused_cheaply_or_gives_what_numpy_does():
    draw, accepted = random.Random(1), 0
    tracemalloc.start()
    try:
        for _ in range(ROUNDS):
            head, binary = valid_body(draw)
            words = re.findall(r'"(?:\\.|[^"])*"|[\w.]+|\W', head)
            for _ in range(draw.randint(1, 2)):
                at = draw.randrange(len(words))
                words[at : at + draw.choice([0, 1, 1, 3])] = draw.choices(ODD + words, k=draw.randint(0, 2))
            head = "".join(words).encode()
            content, encoding = head + binary, draw.choice([None, None, None, "gzip"])
            if encoding:
                content = bytearray(gzip.compress(content, 1, mtime=0))
                if draw.random() < 0.5:
                    content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
                elif draw.random() < 0.2:
                    del content[draw.randrange(len(content)) :]
            length = draw.choice(
                [str(len(head))] * 20 + ["", "-1", "9" * 5000, "\u0663", str(len(head) + 999)]
            )
            try:
                inputs = parsed_inputs(content, length, encoding)
            except ApiError as error:
                assert error.status == 400 and error.response("/v2").body
            else:
                assert inputs == list(expected_inputs(head, binary)), head
                accepted += 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 << 20 and ROUNDS / 50 < accepted < ROUNDS / 2
