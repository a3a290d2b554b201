import json

import pytest

JSON = {"content-type": "application/json"}
USER = {"role": "user", "content": "hi"}
COMMON = [
    ("temperature", -1),
    ("temperature", "hot"),
    ("temperature", float("nan")),
    ("top_p", 1.5),
    ("top_k", -2),
    ("max_tokens", -2),
    ("max_tokens", True),
    ("seed", 1.5),
    ("n", 0),
    ("n", 10**6),
    ("stop", 5),
    ("stream", "yes"),
    ("stream_options", 1),
    ("frequency_penalty", 2.5),
    ("repetition_penalty", 0),
    ("min_p", 2),
    ("logit_bias", {"301": 1}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"enum": list(range(20_000))}}}),
    ("tools", [{"type": "function", "function": {"name": "f"}}]),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}}),
    ("tool_choice", "required"),
    ("best_of", 2),
    ("grammar", 'root ::= "a"'),
    ("stop_token_ids", [301]),
    ("structured_outputs", {"regex": "("}),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}),
]
BAD = [
    *(("chat/completions", {"messages": [USER], name: value}, name) for name, value in COMMON),
    *(("completions", {"prompt": "hi", name: value}, name) for name, value in COMMON),
    *(
        ("completions", {"prompt": p}, "prompt")
        for p in ([-1], [301], [], "", [[]], [[5], [2**70]], [1.0], [5, "a"], None)
    ),
    ("completions", {"prompt": [2**70], "echo": True}, "prompt"),
    ("completions", {"prompt": "\ud800"}, "prompt"),
    ("completions", {"prompt": "hi", "logprobs": 21}, "logprobs"),
    ("completions", {"prompt": "hi", "stop": ["a", 5]}, "stop[1]"),
    ("completions", {"prompt": ["hi"] * 100, "n": 100}, "n"),
    ("completions", {"prompt": "hi", "logit_bias": {"5": 101}}, "logit_bias.5"),
    (
        "chat/completions",
        {"messages": [USER], "chat_template_kwargs": {"chat_template": "x"}},
        "chat_template_kwargs",
    ),
    ("responses", {"input": "hi", "previous_response_id": "resp_1"}, "previous_response_id"),
    ("responses", {"input": "hi", "tools": [{"type": "function"}]}, "tools[0].name"),
    ("responses", {"input": [{"type": "function_call"}]}, "input[0]"),
    ("responses", {"input": [USER | {"content": [{"type": "input_image"}]}]}, "input[0].content"),
    ("messages", {"messages": [USER | {"content": [{"type": "image"}]}]}, "messages[0].content"),
    ("messages", {"messages": [USER], "tool_choice": {"type": "tool"}}, "tool_choice"),
    ("chat/completions", {"messages": []}, "messages"),
    ("chat/completions", {"messages": ["hi"]}, "messages[0]"),
    ("chat/completions", {"messages": [{"role": "user"}]}, "messages[0]"),
    ("chat/completions", {"messages": [USER, USER | {"role": "cat"}]}, "messages[1].role"),
    ("chat/completions", {"messages": [USER | {"content": [{"type": "image_url"}]}]}, "messages[0].content"),
    ("chat/completions", {"messages": [USER | {"content": [{"type": "text"}]}]}, "messages[0].content"),
    ("chat/completions", {"messages": [USER | {"content": "refuse"}]}, "messages"),
    ("chat/completions", {"messages": [USER], "top_logprobs": 2}, "top_logprobs"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_gets_a_400_that_names_it(scripted, stream):
    for route, body, param in BAD:
        response = scripted.http.post(
            f"/v1/{route}", content=json.dumps({"stream": stream} | body), headers=JSON
        )
        assert response.status_code == 400, body
        error = response.json()["error"]
        assert (error["param"], error["type"]) == (param, "invalid_request_error"), body
        assert error["message"].startswith(f"{param}: ")
    assert scripted.sdk.complete("<turn>", temperature=0).text == "over"


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"null", b"\xff\xfe{", b"[" * 100_000, b'{"\\ud800": 1}'], ids=len
)
def test_a_body_that_is_no_request_gets_a_400(scripted, content):
    response = scripted.http.post("/v1/completions", content=content, headers=JSON)
    assert response.status_code == 400 and response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ("[" * 63 + "]" * 63, None),
        (json.dumps('\\"[' * 500 + "\\"), None),
        ("[" * 64 + "]" * 64, "nested more than 64 deep"),
        (json.dumps([[]] * 300_000), "more than 262,144 arrays"),
    ],
    ids=["deep", "string", "too deep", "too many"],
)
def test_the_structure_of_a_body_has_limits(scripted, value, problem):
    content = f'{{"prompt": "hi", "max_tokens": 1, "metadata": {value}}}'
    response = scripted.http.post("/v1/completions", content=content, headers=JSON)
    assert response.status_code == (400 if problem else 200)
    assert not problem or problem in response.json()["error"]["message"]


def test_a_missing_content_type_is_named(scripted):
    response = scripted.http.post("/v1/completions", data={"prompt": "hi"})
    assert response.status_code == 400 and "Content-Type" in response.json()["error"]["message"]


def test_an_overlong_prompt_has_openais_code(scripted):
    response = scripted.http.post("/v1/completions", json={"prompt": [5] * 4096})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_an_unknown_model_or_route_is_a_404(scripted):
    response = scripted.http.post("/v1/completions", json={"prompt": "hi", "model": "other"})
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert scripted.http.get("/v1/nothing").json()["error"]["message"] == "Not Found"


def test_a_huge_prompt_is_refused_without_being_tokenised_whole(scripted):
    front = scripted.front
    before, text = front.memory_info().rss, "word " * 2_000_000
    for route, body in [
        ("completions", {"prompt": text}),
        ("chat/completions", {"messages": [USER | {"content": text}]}),
    ]:
        assert (
            scripted.http.post(f"/v1/{route}", json=body).json()["error"]["code"] == "context_length_exceeded"
        )
    assert front.memory_info().rss - before < 200 << 20
    assert scripted.http.post("/v1/completions", json={"prompt": text * 2}).status_code == 413
