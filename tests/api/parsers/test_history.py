"""Messages as each family's templates want them."""

import copy
import re

import pytest

from expertd.api.parsers import OutputSpec, detect
from tests.support.formats import ARGUMENTS, CALLS, DEEPSEEK, FAMILIES, TOOLS, answer


def call(name, arguments):
    return {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": arguments}}


MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {
        "role": "assistant",
        "content": "I look.",
        "reasoning_content": "Hm.",
        "tool_calls": [call("weather", ARGUMENTS), call("now", "")],
    },
    {"role": "tool", "tool_call_id": "call_now", "content": "noon"},
    {"role": "tool", "tool_call_id": "call_weather", "content": "sun"},
]
LISTED = [{"type": "function", "function": {"name": "now", "description": "The time"}}]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_input_is_untouched(name):
    messages = copy.deepcopy(MESSAGES)
    assert FAMILIES[name].format().adapt(messages, LISTED) != MESSAGES
    assert messages == MESSAGES


@pytest.mark.parametrize(
    ("text", "parsed"),
    [('{"a": 1}', {"a": 1}), ("", {}), ("{", {"arguments": "{"}), ("1", {"arguments": "1"})],
)
def test_arguments_become_objects(text, parsed):
    message = {"role": "assistant", "content": "", "tool_calls": [call("f", text)]}
    (adapted,) = FAMILIES["hermes"].format().adapt([message])
    assert adapted["tool_calls"][0]["function"]["arguments"] == parsed


def test_mistral_ids_are_short_and_still_match():
    mistral = FAMILIES["mistral"].format()
    _, calling, now, weather = adapted = mistral.adapt(MESSAGES)
    ids = [each["id"] for each in calling["tool_calls"]]
    assert ids == [weather["tool_call_id"], now["tool_call_id"]]
    ids += [mistral.call_id(), mistral.call_id()]
    assert len(set(ids)) == 4
    assert all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)
    assert mistral.adapt(adapted[2:]) == adapted[2:]


def test_granite_sees_its_calls_as_it_writes_them():
    granite = FAMILIES["granite"].format()
    system, calling, *results = granite.adapt(MESSAGES, LISTED)
    assert re.match(r"Be brief\.\n\n.*<\|tool_call\|>", system["content"])
    assert answer(granite, OutputSpec(TOOLS), calling["content"]) == ("", "I look.", CALLS)
    assert [result["role"] for result in results] == ["tool_response"] * 2


def test_harmony_puts_each_result_after_its_call():
    _, *turns = FAMILIES["harmony"].format().adapt(MESSAGES)
    said = [turn["content"] or turn["tool_calls"][0]["function"]["name"] for turn in turns]
    assert said == ["now", "noon", "weather", "sun"]
    assert [turn["thinking"] for turn in turns if "thinking" in turn] == ["Hm.\n\nI look."]


def test_harmony_keeps_the_text_beside_a_call_once_an_answer_follows():
    _, *turns = FAMILIES["harmony"].format().adapt([*MESSAGES, {"role": "assistant", "content": "Sunny."}])
    said = [turn["content"] or turn["tool_calls"][0]["function"]["name"] for turn in turns]
    assert said == ["I look.", "now", "noon", "weather", "sun", "Sunny."]


def test_deepseek_is_told_of_tools_that_its_template_omits():
    deepseek = detect(f"{DEEPSEEK[0]} {{{{ tool['function']['arguments'] + '```json' }}}}", {})
    system, calling = deepseek.adapt([MESSAGES[1] | {"content": ""}], LISTED)
    assert "The time" in system["content"]
    assert calling["content"] is None
    assert calling["tool_calls"][0]["function"]["arguments"] == ARGUMENTS
    assert FAMILIES["deepseek-v3"].format().adapt(MESSAGES, LISTED)[0] == MESSAGES[0]
