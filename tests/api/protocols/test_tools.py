"""Reasoning, tools and structured output in chat, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.agents import CITY, CLOCK, NAME, WEATHER

TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]
ASK = [{"role": "user", "content": "<ask>"}]


def chat(agent, messages=ASK, **options):
    return agent.openai.chat.completions.create(model=NAME, messages=messages, **options)


def rendered(agent, **body):
    tokens = agent.http.post("/tokenize", json=body).json()["tokens"]
    return agent.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_reasoning_text_and_a_call_come_apart_streamed_and_not(agent):
    whole = chat(agent, tools=TOOLS)
    with agent.openai.chat.completions.stream(model=NAME, messages=ASK, tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        message, (call,) = choice.message, choice.message.tool_calls
        assert message.reasoning == message.reasoning_content == "Let me see."
        assert (message.content, choice.finish_reason) == ("One moment.", "tool_calls")
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2

    result = {"role": "tool", "tool_call_id": call.id, "content": "<turn>"}
    messages = [*ASK, message.to_dict(), result]
    assert chat(agent, messages, tools=TOOLS).choices[0].message.content == "over"
    assert rendered(agent, messages=messages) == (
        "[user]<ask>[assistant]<think>Let me see.</think>One moment."
        '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>[tool]<turn>'
    )


def test_with_choice_none_no_tool_is_offered_or_called(agent):
    answer = chat(agent, tools=TOOLS, tool_choice="none")
    assert answer.choices[0].message.tool_calls is None
    assert answer.usage.prompt_tokens == chat(agent).usage.prompt_tokens


def test_a_stop_string_does_not_end_the_reasoning(agent):
    choice = chat(agent, tools=TOOLS, stop=["see", "ment"]).choices[0]
    assert (choice.message.reasoning, choice.message.content) == ("Let me see.", "One mo")
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


@pytest.mark.parametrize(
    ("choice", "liked", "called"),
    [
        ("required", "wL", ("weather", {"city": "Lima"})),
        ("required", "cO", ("clock", {"city": "Oslo"})),
        ({"type": "function", "function": {"name": "clock"}}, "wL", ("clock", {"city": "Lima"})),
    ],
)
def test_a_random_model_can_be_made_to_call(agent, choice, liked, called):
    text = '<think>: "Oslo"}}\n' + liked
    *scripted, first, second = agent.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "max_tokens": 200}
    options["logit_bias"] = dict.fromkeys(scripted, -100) | {first: 100, second: 100}
    (answer,) = chat(agent, [{"role": "user", "content": "hi"}], **options).choices
    (call,) = answer.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == called
    assert (answer.message.content, answer.finish_reason) == (None, "tool_calls")


def test_a_long_chain_of_references_harms_no_process(agent):
    chain = {f"{n:x}": {"items": {"$ref": f"#/d/{n + 1:x}"}} for n in range(1900)} | {f"{1900:x}": {}}
    format = {
        "type": "json_schema",
        "json_schema": {"name": "chain", "schema": {"d": chain, "$ref": "#/d/0"}},
    }
    before = agent.process.children()
    body = {"messages": ASK, "response_format": format, "max_tokens": 3}
    assert agent.http.post("/v1/chat/completions", json=body).status_code in (200, 400)
    assert agent.process.children() == before and agent.sdk.complete("<turn>").text == "over"


@pytest.mark.slow
def test_a_schema_that_would_take_minutes_is_refused(agent):
    schema = {"patternProperties": {f"^k{n}_[a-z]+$": {"type": "string"} for n in range(900)}}
    with pytest.raises(openai.BadRequestError, match="too complex"):
        chat(agent, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})
    assert chat(agent, response_format={"type": "json_object"}, max_tokens=1).choices


def test_a_choice_must_name_a_tool(agent):
    with pytest.raises(openai.BadRequestError, match="no tool 'rain'"):
        chat(agent, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "rain"}})


def test_the_template_gets_its_variables(agent):
    body = {"messages": ASK, "chat_template_kwargs": {"motto": "Be brief."}}
    assert rendered(agent, **body, reasoning_effort="high") == "[effort high True]Be brief.[user]<ask>"
    assert rendered(agent, **body, reasoning_effort="none") == "[effort low False]Be brief.[user]<ask>"


def test_a_text_completion_follows_a_schema(agent):
    format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    body = {"prompt": "hi", "response_format": format, "n": 8, "top_k": 0, "seed": 1}
    choices = agent.http.post("/v1/completions", json=body).json()["choices"]
    assert {json.loads(choice["text"])["city"] for choice in choices} == {"Oslo", "Lima"}


def test_the_models_own_sampling_applies_unless_the_request_has_its_own(agent):
    def sample(seed, **options):
        return agent.sdk.complete("hello", seed=seed, max_tokens=12, ignore_eos=True, **options).text

    with ThreadPoolExecutor() as threads:
        assert set(threads.map(sample, range(3))) == {sample(0, temperature=0)}  # its top_k is 1
    assert sample(1, top_k=0) == sample(1, top_k=0, temperature=0.7) != sample(1, top_k=0, temperature=1)
    assert "top_p in generation_config.json is out of range" in agent.output


def test_each_served_name_is_listed_and_the_path_is_not(agent):
    assert [model.id for model in agent.openai.models.list()] == [NAME, "alias"]
    assert agent.sdk.complete("<turn>", model="alias").model == NAME
    with pytest.raises(openai.NotFoundError):
        agent.openai.completions.create(model=agent.model, prompt="hi")
