"""Calls that a model writes in the wrong place, or not quite as it was taught."""

import pytest

from expertd.api.parsers import OutputSpec, ToolCallStart, ToolSpec
from tests.api.parsers.families import DSML, FAMILIES
from tests.support.formats import CALLS, NOW, TOOLS, WEATHER, answer, events

AUTO = OutputSpec(TOOLS)
UNOPENED = FAMILIES["qwen-xml"].calls.replace("<tool_call>\n", "")
each_inline = pytest.mark.parametrize("name", [name for name in FAMILIES if name != "harmony"])


def parsed(name, text, spec=AUTO, prompt=""):
    format = FAMILIES[name].format()
    assert events(format, spec, text, prompt) == events(format, spec, [text], prompt)
    return answer(format, spec, text, prompt)


def thinking(name, text):
    return FAMILIES[name].thought.replace("Hm.", text)


def test_qwen_may_leave_out_the_opener():
    assert parsed("qwen-xml", f"I look.\n\n{UNOPENED}") == ("", "I look.", CALLS)
    assert parsed("qwen-xml", f"Hm.\n{UNOPENED}", prompt="<think>\n") == ("Hm.", "", CALLS)


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        (UNOPENED, OutputSpec((ToolSpec("other", {}),))),
        (UNOPENED, OutputSpec((WEATHER._replace(strict=True), ToolSpec("other", {})))),
        ("Write <function=now> to call it, or <function=", AUTO),
    ],
    ids=["not on offer", "strict", "a mention"],
)
def test_what_only_looks_unopened_is_content(text, spec):
    assert parsed("qwen-xml", text, spec) == ("", text, [])


@each_inline
def test_calls_that_end_the_reasoning_are_made(name):
    thought = thinking(name, f"Hm.\n{FAMILIES[name].calls}")
    assert parsed(name, thought) == ("Hm.", "", CALLS)
    assert parsed(name, thought + "Wait.") == ("Hm.", "Wait.", CALLS)
    assert parsed(name, thought, OutputSpec(TOOLS, parallel=False)).calls == CALLS[:1]
    assert parsed(name, thought + FAMILIES[name].calls).calls == CALLS  # and not twice


@each_inline
def test_a_draft_stays_reasoning(name):
    calls = FAMILIES[name].calls
    for text, spec in [
        (f"I could {calls} but will not.", AUTO),
        (calls.partition("ris")[0] + "ris", AUTO),
        (calls, OutputSpec((ToolSpec("other", {}),))),
        (calls, OutputSpec((WEATHER._replace(strict=True), NOW._replace(strict=True)))),
    ]:
        reasoning, content, made = parsed(name, thinking(name, text) + "No.", spec)
        assert "Paris" in reasoning
        assert (content, made) == ("No.", [])


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("gemma", '{ a: "x\\n", <|"|>b<|"|>: [1, None,], c:word}', {"a": "x\n", "b": [1, None], "c": "word"}),
        ("gemma", '{a:<|"|>\\n"}<tool_call|><|"|>}', {"a": '\\n"}<tool_call|>'}),
        ("gemma", "{a:{b:[1", {"a": {"b": [1]}}),
        (
            "lfm2",
            r"""(a='\'\x41\u00e9\U0001f600\d\/', b="\/")""",
            {"a": "'A\u00e9\U0001f600\\d\\/", "b": "/"},
        ),
        ("lfm2", '(a="""x"\ny""", b=(1, true), c = \'\',)', {"a": 'x"\ny', "b": [1, True], "c": ""}),
        ("lfm2", '(a="f("x")", b=1)', {"a": 'f("x")', "b": 1}),
        ("lfm2", "(a='print('x', 'y')', b={'k': 'v'})", {"a": "print('x', 'y')", "b": {"k": "v"}}),
    ],
)
def test_loose_literals(name, text, arguments):
    call = {
        "gemma": "<|tool_call>call:now{}<tool_call|>",
        "lfm2": "<|tool_call_start|>[now{}]<|tool_call_end|>",
    }
    assert parsed(name, call[name].format(text)) == ("", "", [("now", arguments)])


@pytest.mark.parametrize(
    ("schema", "attribute", "value"),
    [
        ({}, ' string="true"', "12"),
        ({}, ' string="false"', 12),
        ({"type": ["string", "integer"]}, ' string="true"', "12"),
        ({"type": "integer"}, ' string="true"', 12),
        ({"type": "string"}, ' string="false"', "12"),
        ({"type": "string"}, "", "12"),
    ],
)
def test_deepseek_says_what_is_a_string_unless_the_schema_does(schema, attribute, value):
    call = f'<@function_calls><@invoke name="f"><@parameter name="x"{attribute}>12</@parameter></@invoke>'
    spec = OutputSpec((ToolSpec("f", {"properties": {"x": schema}}),))
    assert parsed("deepseek-v3.2", call.replace("@", DSML), spec).calls == [("f", {"x": value})]


def test_kimi_may_leave_out_the_index():
    assert parsed("kimi", FAMILIES["kimi"].calls.replace(":0", "")).calls == CALLS


@pytest.mark.parametrize("rest", ["", "</think><tool_c"])
def test_a_draft_is_not_called_when_the_answer_is_cut_short(rest):
    family = FAMILIES["qwen-xml"]
    made = (
        family.format().parser(AUTO, "").push(f"<think>Maybe {family.calls}{rest}", last=True, truncated=True)
    )
    assert not [event for event in made if isinstance(event, ToolCallStart)]
    assert rest or made[0].text == f"Maybe {family.calls}"
