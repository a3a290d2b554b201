"""/v1/responses and /v1/messages, through their makers' clients."""

import json

import anthropic
import pytest

from tests.support import models
from tests.support.agents import CITY, NAME, WEATHER

FUNCTION = {"type": "function", **WEATHER}
TOOL = {"name": "weather", "description": WEATHER["description"], "input_schema": CITY}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
ASK = {"role": "user", "content": "<ask>"}


@pytest.fixture
def round_trip_tokens(agent):
    """Those of a whole round trip in chat's own form."""
    said = {"role": "assistant", "content": "One moment.", "reasoning": "Let me see.", "tool_calls": [CALL]}
    messages = [{"role": "system", "content": "Hi"}, ASK, said, {"role": "tool", "content": "<turn>"}]
    body = {"messages": messages, "tools": [{"type": "function", "function": WEATHER}]}
    return agent.http.post("/tokenize", json=body).json()["count"]


def test_a_response_has_the_same_items_streamed_and_not(agent, round_trip_tokens):
    options = {
        "model": NAME,
        "instructions": "Hi",
        "tools": [FUNCTION, {"type": "web_search"}],
        "store": True,
        "metadata": {"a": "b"},
    }
    whole = agent.openai.responses.create(input="<ask>", **options)
    with agent.openai.responses.stream(input="<ask>", **options) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Let me see.", "One moment.")
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
        assert response.status == "completed"
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "<turn>"}
        after = agent.openai.responses.create(input=[ASK, *response.output, result], **options)
        assert (after.output_text, after.usage.input_tokens) == ("over", round_trip_tokens)


def test_a_responses_events_fit_the_official_types(agent):
    events = list(agent.openai.responses.create(model=NAME, input="<ask>", tools=[FUNCTION], stream=True))
    for event in events:
        assert type(event).model_validate(event.to_dict()).type == event.type
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type.endswith("item.done")] == events[-1].response.output
    arguments = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert len(arguments) > 1 and "".join(arguments) == events[-1].response.output[-1].arguments


def test_a_response_that_is_cut_short_says_so(agent):
    *_, last = agent.openai.responses.create(model=NAME, input="<stop>", max_output_tokens=1, stream=True)
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert (last.response.output_text, last.response.output[0].status) == ("ok E", "incomplete")


def test_a_message_has_the_same_blocks_streamed_and_not(agent, round_trip_tokens):
    system = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
    client, options = agent.anthropic, {"model": NAME, "system": system, "tools": [TOOL]}
    whole = client.messages.create(messages=[ASK], max_tokens=10**6, metadata={"user_id": "u"}, **options)
    with client.messages.stream(messages=[ASK], max_tokens=50, **options) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, use = message.content
        assert (thinking.thinking, text.text) == ("Let me see.", "One moment.")
        assert message.stop_reason == "tool_use"
        assert (use.name, use.input, message.usage.output_tokens) == ("weather", {"city": "Oslo"}, 12)
        parts = [{"type": "text", "text": "<turn>"}]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": parts}]
        said = {"role": "assistant", "content": message.content}
        messages = [ASK, said, {"role": "user", "content": results}]
        after = client.messages.create(messages=messages, max_tokens=9, **options)
        assert (after.content[0].text, after.stop_reason) == ("over", "end_turn")
        assert client.messages.count_tokens(messages=messages, **options).input_tokens == round_trip_tokens
        assert after.usage.input_tokens + after.usage.cache_read_input_tokens == round_trip_tokens
        assert after.usage.cache_read_input_tokens > 0


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"max_tokens": 9, "stop_sequences": ["x", "END"]}, ("ok ", "stop_sequence", "END")),
        ({"max_tokens": 2}, ("ok EN", "max_tokens", None)),
    ],
)
def test_a_message_says_why_it_stopped(agent, options, ending):
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "<stop>"}]
    with agent.anthropic.messages.stream(model=NAME, messages=messages, **options) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


def test_an_overlong_prompt_is_refused_in_anthropics_words_and_can_still_be_counted(agent):
    options = {"model": NAME, "messages": [{"role": "user", "content": "a" * 100_000}]}
    with pytest.raises(anthropic.BadRequestError) as caught:
        agent.anthropic.messages.create(max_tokens=1, **options)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["message"].startswith("prompt is too long")
    assert agent.anthropic.messages.count_tokens(**options).input_tokens == 100_006


def test_tokens_come_and_go_in_both_spellings(agent):
    expected = models.tokenizer().encode("a🦊")
    for body in ({"prompt": "a🦊"}, {"content": "a🦊", "add_special": False}):
        assert agent.http.post("/tokenize", json=body).json()["tokens"] == expected
    detokenized = agent.http.post("/detokenize", json={"tokens": expected}).json()
    assert detokenized == {"prompt": "a🦊", "content": "a🦊"}
    assert agent.http.post("/detokenize", json={"tokens": [301]}).json()["error"]["param"] == "tokens"
