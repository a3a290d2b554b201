"""What agents and other servers' clients really send."""

import json

import pytest

from expertd.api.http.errors import ApiError
from expertd.api.protocols.responses.recent_items import RecentItems
from expertd.api.protocols.responses.responses_body import ResponsesBody
from tests.support import agents, models
from tests.support.agents import CITY, CLOCK, NAME, WEATHER
from tests.support.servers import Server

ASK = {"role": "user", "content": "<ask>"}
TURN = {"role": "user", "content": "<turn>"}
SAID = {"role": "assistant", "content": "Yes."}
NO_IMAGE = "[An image was left out: this model reads only text.]"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
INPUT_IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def post(server, route, **body):
    return server.http.post(f"/v1/{route}", json=body)


def chat_prompt(agent, messages):
    tokens = agent.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    return agent.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def count(agent, **body):
    return post(agent, "messages/count_tokens", **body).json()["input_tokens"]


def input_tokens(agent, items):
    return post(agent, "responses", input=items, max_output_tokens=1).json()["usage"]["input_tokens"]


def choice(server, prompt, **body):
    return post(server, "completions", prompt=prompt, temperature=0, **body).json()["choices"][0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "ignored"),
    [
        ("chat/completions", {"messages": [TURN], "verbosity": "low", "max_tokens": -1}, None),
        ("chat/completions", {"messages": [TURN], "reasoning": {"exclude": True}}, "reasoning.exclude"),
        ("chat/completions", {"messages": [TURN | {"a": 1}] * 2, "é\r\n": 1}, "%C3%A9%0D%0A, messages[].a"),
        ("completions", {"prompt": "<turn>", "a": 1, "": 1}, 'a, ""'),
        (
            "messages",
            {
                "messages": [{"role": "system", "content": "x", "output_config": {"effort": "low"}}, TURN],
                "safeguards": [],
                "diagnostics": {},
            },
            "safeguards, diagnostics, messages[].output_config",
        ),
        (
            "responses",
            {
                "input": "<turn>",
                "reasoning": {"context": "all_turns"},
                "tools": [{"type": "function", **WEATHER, "output_schema": CITY}],
            },
            "tools[].output_schema, reasoning.context",
        ),
    ],
)
def test_an_unknown_field_is_ignored_and_reported(agent, route, body, ignored, stream):
    response = post(agent, route, stream=stream, **body)
    assert (response.status_code, response.headers.get("x-ignored-fields")) == (200, ignored)
    assert '"over"' in response.text


def test_an_unknown_field_is_logged_once(agent):
    for _ in range(2):
        assert post(agent, "completions", prompt="<turn>", max_tokenz=1).is_success
    assert agent.output.count("max_tokenz") == 1


@pytest.mark.slow
def test_strict_requests_any_name_and_the_tokenizers_own_end_token(tmp_path):
    models.save_scripted(tmp_path, agents.SCRIPTS)
    models.edit_json(tmp_path / "tokenizer_config.json", eos_token="</think>")
    with Server(tmp_path, "--strict-requests", "--served-model-name=*", "--threads=1") as server:
        error = post(server.ready(), "chat/completions", messages=[TURN | {"a": 1}]).json()["error"]
        assert (error["param"], error["code"]) == ("messages[0].a", "unsupported_parameter")
        assert choice(server, "<ask>", model="any")["text"] == "<think>Let me see."
        assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == [str(tmp_path)]


def test_an_offer_of_http2_is_declined(agent):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    response = agent.http.post("/v1/chat/completions", json={"messages": [TURN]}, headers=headers)
    assert response.json()["choices"][0]["message"]["content"] == "over"


def test_other_servers_spellings_mean_the_same(agent):
    assert choice(agent, "<stop>", n_predict=1)["text"] == "ok E"
    assert choice(agent, "<turn>", n_predict=-1)["text"] == "over"
    options = {"prompt": "<stop>over", "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    options["logit_bias"] = {"70": 100}
    plain, ours, theirs = (
        choice(agent, **options, **more)
        for more in ({}, {"repetition_penalty": 100}, {"repeat_penalty": 100})
    )
    assert plain != ours == theirs


def test_stop_token_ids_and_min_tokens(agent):
    whole = choice(agent, "<stop>", return_token_ids=True)["token_ids"]
    stopped = choice(agent, "<stop>", stop_token_ids=[whole[1]], ignore_eos=True)
    assert (stopped["text"], stopped["finish_reason"]) == ("ok E", "stop")
    least = len(whole) + 2
    longer = choice(agent, "<stop>", min_tokens=least, max_tokens=least, stop="ok", return_token_ids=True)
    assert (len(longer["token_ids"]), longer["finish_reason"]) == (least, "length")
    assert choice(agent, "<stop>", min_tokens=len(whole) - 1, return_token_ids=True)["token_ids"] == whole


@pytest.mark.parametrize(
    ("body", "answers"),
    [
        ({"guided_choice": ['a "b"', "🦊/"]}, {'a "b"', "🦊/"}),
        ({"structured_outputs": {"regex": r"[12]/\."}}, {"1/.", "2/."}),
        ({"structured_outputs": {"json": '{"const": 5}'}}, {"5"}),
        ({"json_schema": {"const": 5}}, {"5"}),
    ],
)
def test_structured_outputs_constrain_the_answer(agent, body, answers):
    assert choice(agent, "<turn>", max_tokens=30, **body)["text"].lstrip() in answers
    reply = post(agent, "chat/completions", messages=[TURN], max_tokens=30, **body).json()
    assert reply["choices"][0]["message"]["content"].lstrip() in answers


def test_a_schema_loses_what_cannot_be_enforced_unless_it_is_strict(agent):
    tags = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
    schema = CITY | {"properties": {"tags": tags}, "required": ["tags"]}
    loose, strict = (
        post(agent, "completions", prompt="<turn>", response_format=format, max_tokens=50).json()
        for format in (
            {"type": "json_schema", "json_schema": {"schema": schema, "strict": one}} for one in (False, True)
        )
    )
    assert json.loads(loose["choices"][0]["text"]) == {"tags": [1]}
    assert "uniqueItems of the property 'tags'" in strict["error"]["message"]


def test_only_the_allowed_tools_can_be_called(agent):
    tools = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    options = {"tools": tools, "tool_choice": allowed, "parallel_tool_calls": False, "max_tokens": 200}
    reply = post(agent, "chat/completions", messages=[ASK], **options).json()
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "clock"


def test_the_billing_header_is_left_out(agent):
    blocks = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1f;", "Hi")]
    assert count(agent, system=blocks, messages=[TURN]) == count(agent, system="Hi", messages=[TURN])


def test_an_older_image_becomes_a_note_in_chat(agent):
    shown = {"role": "user", "content": [{"type": "text", "text": "Look"}, IMAGE_URL]}
    call = {"id": "1", "function": {"name": "read"}}
    result = {"role": "tool", "tool_call_id": "1", "content": [IMAGE_URL]}
    assert f"Look\n{NO_IMAGE}" in chat_prompt(agent, [shown, SAID, TURN])
    assert NO_IMAGE in chat_prompt(agent, [ASK | {"images": ["AAAA"]}, SAID, TURN])
    assert chat_prompt(agent, [ASK, SAID | {"tool_calls": [call]}, result, shown]).count(NO_IMAGE) == 2
    error = post(agent, "chat/completions", messages=[ASK, SAID, shown]).json()["error"]
    assert error["param"] == "messages[2].content"


@pytest.mark.parametrize(
    ("part", "note"),
    [
        (IMAGE, NO_IMAGE),
        ({"type": "tool_reference", "tool_name": "f"}, "[The tool f can be called.]"),
        ({"type": "document", "source": {"type": "text", "data": "Its text"}}, "Its text"),
        (
            {
                "type": "search_result",
                "title": "T",
                "source": "S",
                "content": [{"type": "text", "text": "x"}],
            },
            "T (S)\nx",
        ),
    ],
)
def test_any_part_of_a_result_or_an_older_message_becomes_text(agent, part, note):
    def history(content):
        use = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": content}
        return [ASK | {"content": content}, SAID | {"content": [use]}, ASK | {"content": [result]}]

    assert count(agent, messages=history([part])) == count(agent, messages=history(note))


def test_an_image_or_a_foreign_item_becomes_a_note_in_responses(agent):
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1"}
    given = [ASK, {"type": "web_search_call", "action": {}}, call, result | {"output": [INPUT_IMAGE]}]
    note = "[A part of type 'web_search_call' was left out: this model reads only text.]"
    noted = [ASK, SAID | {"content": note}, call, result | {"output": NO_IMAGE}]
    assert input_tokens(agent, given) == input_tokens(agent, noted)
    shell = result | {"type": "local_shell_call_output", "output": NO_IMAGE}
    assert input_tokens(agent, [*given[:3], shell]) == input_tokens(agent, noted)


def test_a_namespaces_tools_are_offered_and_called_apart_from_it(agent):
    namespace = {
        "type": "namespace",
        "name": "mcp__x",
        "description": "",
        "tools": [{"type": "function", **CLOCK}],
    }
    options = {"model": NAME, "parallel_tool_calls": False, "max_output_tokens": 200}
    response = agent.openai.responses.create(
        input=[ASK], tools=[namespace], tool_choice="required", **options
    )
    call = response.output[-1]
    assert (call.type, call.namespace, call.name) == ("function_call", "mcp__x", "clock")
    flat = call.to_dict() | {"name": "mcp__x__clock", "namespace": None}
    assert input_tokens(agent, [ASK, call.to_dict(), TURN]) == input_tokens(agent, [ASK, flat, TURN])


@pytest.mark.slow
def test_a_custom_tool_takes_plain_text(tmp_path):
    call = ["<tool_call>", '\n{"name": "patch", ', '"arguments": {"input"', ': "a\\nb"}}\n', "</tool_call>"]
    with agents.server(tmp_path, [*models.SCRIPTS, (["<ask>", *call], models.END)]) as agent:
        options = {"model": NAME, "tools": [{"type": "custom", "name": "patch", "format": {"type": "text"}}]}
        events = list(agent.ready().openai.responses.create(input=[ASK], stream=True, **options))
        for event in events:
            assert type(event).model_validate(event.to_dict()).type == event.type
        (made,) = events[-1].response.output
        assert (made.type, made.name, made.input) == ("custom_tool_call", "patch", "a\nb")
        result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "<turn>"}
        assert agent.openai.responses.create(input=[ASK, made, result], **options).output_text == "over"


@pytest.mark.parametrize("store", [None, False])
def test_an_item_reference_resolves_if_the_item_was_stored(agent, store):
    output = post(agent, "responses", input=[ASK], store=store).json()["output"]
    referring = [ASK, *({"type": "item_reference", "id": item["id"]} for item in output), TURN]
    if store is None:
        assert input_tokens(agent, referring) == input_tokens(agent, [ASK, *output, TURN])
    else:
        assert "set store to false" in post(agent, "responses", input=referring).json()["error"]["message"]


def test_references_count_towards_the_size_of_a_body():
    recent = RecentItems()
    recent.add({"id": "a", "role": "assistant", "content": "x" * (1 << 20)})
    with pytest.raises(ApiError, match="exceed 16 MiB"):
        ResponsesBody.model_validate({"input": [{"id": "a"}] * 17}).resolve_references(recent)


def test_the_least_recently_used_item_goes_first():
    recent = RecentItems(capacity=25)
    recent.add({"id": "a"})
    recent.add({"id": "b"})
    assert json.loads(recent.get("a")) == {"id": "a"}
    recent.add({"id": "c"})
    assert [bool(recent.get(id)) for id in "abc"] == [True, False, True]


def test_an_overflow_has_the_words_that_clients_look_for(agent):
    error = post(agent, "chat/completions", messages=[ASK | {"content": "a" * 5000}]).json()["error"]
    assert error["message"].startswith("prompt is too long") and "maximum context length" in error["message"]


def test_embeddings_are_refused_with_the_reason(agent):
    response = post(agent, "embeddings", input="a")
    assert response.status_code == 404 and "only generates text" in response.json()["error"]["message"]
