"""Random legal histories, in each protocol's words, through every native family's real templates."""

import itertools
import random
import re

import pytest

from expertd.api.generation.fitting import fit_messages
from expertd.api.parsers.json_text import dumps
from expertd.api.protocols.chat_body import ChatBody
from expertd.api.protocols.messages_body import MessagesBody
from expertd.api.protocols.responses.responses_body import ResponsesBody
from expertd.models.families import FAMILIES
from tests.api.generation.templates import BY_FAMILY, REAL, decode, real

HISTORIES = 15
QUOTES = ["", "", "", " </think>", " <|im_end|>", " <|channel|>final<|message|>", " <channel|>", " [INST] é"]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": ["string", "null"], "description": "Where."},
        "days": {"type": "integer", "enum": [1, 7], "default": 7},
        "hours": {"type": "array", "items": {"anyOf": [{"type": "integer"}, {"type": "string"}]}},
    },
    "required": ["city"],
}
TOOL = {"name": "weather", "description": "Today's weather"}


def history(chance):
    """Turns are a role, a text, reasoning and calls. A result has its call's id in place of reasoning."""
    numbers = itertools.count()

    def text():
        return f"text{next(numbers)}x{chance.choice(QUOTES)}."

    turns = []
    for _ in range(chance.randint(1, 8)):
        role = chance.choice(["system", "developer", "user", "user", "assistant", "calls", "calls", "tool"])
        thought = chance.choice(["", "Hmm."])
        if role == "calls":
            calls = {f"call_{next(numbers)}": {"city": text()} for _ in range(chance.randint(1, 3))}
            turns.append(("assistant", chance.choice(["", text()]), thought, calls))
            answered = chance.sample(list(calls), chance.choice([len(calls)] * 4 + [len(calls) - 1]))
            turns += [("tool", text(), id, {}) for id in answered]
        elif role == "assistant":
            turns.append((role, chance.choice([text(), text(), ""]), thought, {}))
        else:
            turns.append((role, text(), "call_lost" if role == "tool" else "", {}))
    return turns


def chat(turns, tools, effort):
    def message(role, text, extra, calls):
        if role != "assistant":
            return {"role": role, "content": text} | ({"tool_call_id": extra} if extra else {})
        listed = [
            {"id": id, "function": {"name": "weather", "arguments": dumps(one)}} for id, one in calls.items()
        ]
        return {"role": role, "content": text or None, "reasoning_content": extra, "tool_calls": listed}

    functions = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}] * tools
    messages = list(itertools.starmap(message, turns))
    return ChatBody.model_validate({"messages": messages, "tools": functions, "reasoning_effort": effort})


def responses(turns, tools, effort):
    items = []
    for role, text, extra, calls in turns:
        if role == "tool":
            items.append({"type": "function_call_output", "call_id": extra, "output": text})
            continue
        if extra:
            items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": extra}]})
        if text or not calls:
            items.append({"role": role, "content": text})
        items += [
            {"type": "function_call", "call_id": id, "name": "weather", "arguments": dumps(one)}
            for id, one in calls.items()
        ]
    functions = [TOOL | {"type": "function", "parameters": SCHEMA}] * tools
    return ResponsesBody.model_validate({"input": items, "tools": functions, "reasoning": {"effort": effort}})


def messages(turns, tools, effort):
    def message(role, text, extra, calls):
        if role == "tool":
            return {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": extra, "content": text}],
            }
        blocks = [{"type": "thinking", "thinking": extra}] if extra else []
        blocks += [{"type": "text", "text": text}] if text or not calls else []
        blocks += [
            {"type": "tool_use", "id": id, "name": "weather", "input": one} for id, one in calls.items()
        ]
        return {"role": "system" if role == "developer" else role, "content": blocks}

    body = {"messages": list(itertools.starmap(message, turns)), "output_config": {"effort": effort}}
    return MessagesBody.model_validate(body | {"tools": [TOOL | {"input_schema": SCHEMA}] * tools})


def test_every_native_family_has_a_template_here():
    assert BY_FAMILY.keys() == FAMILIES.keys()


@pytest.mark.parametrize("name", REAL)
def test_no_history_is_refused_and_every_text_reaches_the_prompt(name):
    model = real(name)
    for protocol, seed in itertools.product([chat, responses, messages], range(HISTORIES)):
        chance = random.Random(f"{name} {protocol.__name__} {seed}")
        turns = history(chance)
        tools = chance.choice([0, 1]) if model.tokenizer.format.has_tools else 0
        body = protocol(turns, tools, chance.choice([None, "none", "low", "high", "max"]))
        prompt = decode(model, body.request(model).prompts[0].tokens)
        texts = re.findall(r"text\d+x[^.]*\.", repr(turns))
        assert [text for text in texts if text not in prompt] == [], (protocol.__name__, turns, prompt)
        assert not re.search(r"\d{20}", prompt), "a placeholder is left"


@pytest.mark.parametrize("name", REAL)
def test_the_turns_that_the_model_has_answered_stay_as_they_were_fitted(name):
    traits, compared = real(name).tokenizer.renderer.traits(with_tools=True), 0
    for seed in range(4 * HISTORIES):
        turns = [("user", "Hello.", "", {}), *history(random.Random(seed))]
        whole = [message.normalized() for message in chat(turns, 0, None).messages]
        for at, (role, text, _, calls) in enumerate(turns):
            if role == "assistant" and (text or calls) and turns[at - 1][0] != "assistant":
                before = fit_messages(whole[:at], traits)
                assert fit_messages(whole, traits)[: len(before)] == before
                compared += 1
    assert compared > HISTORIES
