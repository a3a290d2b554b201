"""Parsing each family's answers."""

import itertools
import json
import re

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from expertd.api.parsers import Arguments, Content, OutputSpec, Reasoning, ToolCallStart, ToolSpec, detect
from tests.api.parsers.families import FAMILIES
from tests.support.formats import ARGUMENTS, CALLS, TOOLS, answer, events

AUTO = OutputSpec(TOOLS)
each_family = pytest.mark.parametrize("name", FAMILIES)
each_inline = pytest.mark.parametrize("name", [name for name in FAMILIES if name != "harmony"])
GRANITE, HERMES, HARMONY = (FAMILIES[name].format() for name in ("granite", "hermes", "harmony"))


@each_family
def test_reasoning_and_calls(name):
    family = FAMILIES[name]
    assert family.format().name == name.removesuffix("-compact")
    assert family.format().markers == set(family.tokens)
    assert answer(family.format(), AUTO, family.thought + family.calls) == ("Hm.", "", CALLS)
    assert answer(family.format(), OutputSpec(TOOLS, parallel=False), family.calls) == ("", "", CALLS[:1])
    text = family.thought + family.says.format("a <b\n")
    assert answer(family.format(), AUTO, text) == ("Hm.", "a <b\n", [])


@each_family
@seed(8)
@settings(max_examples=80, deadline=None, database=None)
@given(data=st.data())
def test_cuts_change_nothing(name, data):
    family = FAMILIES[name]
    valid = family.thought + family.calls
    words = [*re.findall(r"<[^<>]+>|\[[A-Z_/]+\]|\w+|\W", valid), "\\", "\u00e9", " \n", "<tool_call>"]
    garbage = st.lists(st.sampled_from(words), max_size=20).map("".join)
    places = st.integers(0, len(valid))
    mangled = st.builds(lambda a, middle, b: valid[:a] + middle + valid[b:], places, garbage, places)
    text = data.draw(st.just(valid) | places.map(lambda end: valid[:end]) | garbage | mangled)
    spec = data.draw(
        st.sampled_from(
            [AUTO, AUTO, OutputSpec(), OutputSpec(TOOLS, parallel=False), OutputSpec(TOOLS, schema={})]
        )
    )
    prompt = data.draw(st.sampled_from(["", "<think>\n", "</think>"]))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    whole = events(family.format(), spec, [text], prompt)
    assert events(family.format(), spec, text, prompt) == whole
    chunks = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
    assert events(family.format(), spec, chunks, prompt) == whole


@each_family
def test_content_and_arguments_stream(name):
    family = FAMILIES[name]
    assert family.format().parser(AUTO, "").push(family.says.format("Hello")) == [Content("Hello")]
    early = family.format().parser(AUTO, "").push(family.calls.partition("ris")[0])
    assert early == [ToolCallStart("weather"), Arguments('{"city": "Pa')]


@each_family
def test_a_call_cut_short_is_not_valid_json(name):
    family = FAMILIES[name]
    parsed = events(family.format(), AUTO, family.calls.partition("ris")[0])
    assert parsed == [ToolCallStart("weather"), Arguments('{"city": "Pa')]


@each_inline
def test_whitespace_around_calls_is_dropped(name):
    family = FAMILIES[name]
    assert answer(family.format(), AUTO, f"I look.\n\n{family.calls}\n") == ("", "I look.", CALLS)


@each_family
@pytest.mark.parametrize(
    "spec", [OutputSpec(), OutputSpec((ToolSpec("other", {}),))], ids=["no tools", "other tools"]
)
def test_what_is_no_call_is_content(name, spec):
    family = FAMILIES[name]
    _, content, calls = answer(family.format(), spec, family.calls)
    assert not calls
    assert "Paris" in content
    assert not [mark for mark in family.tokens if mark in content and not re.fullmatch(r"</?\w+>", mark)]


@each_inline
def test_a_false_start_does_not_hide_a_call(name):
    family = FAMILIES[name]
    _, content, calls = answer(family.format(), AUTO, family.tokens[0] + family.calls)
    assert (content, calls) == ("<tool_call>" if family.tokens[0] == "<tool_call>" else "", CALLS)


@pytest.mark.parametrize("name", [name for name in FAMILIES if ARGUMENTS in FAMILIES[name].calls])
def test_marks_in_strings_do_not_end_a_call(name):
    family = FAMILIES[name]
    city = '"}]\\```' + "".join(family.tokens)
    text = family.calls.replace('"Paris"', json.dumps(city, ensure_ascii=False))
    assert answer(family.format(), AUTO, text) == ("", "", [("weather", {"city": city, "days": 2}), CALLS[1]])


@each_family
def test_an_answer_to_a_schema_is_untouched(name):
    family = FAMILIES[name]
    text = json.dumps([family.calls], ensure_ascii=False)
    assert answer(family.format(), OutputSpec(TOOLS, schema={}), family.says.format(text)) == ("", text, [])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments": {"city": "Paris"}, "name": "weather"}', {"city": "Paris"}),
        ('{"id": [1], "name": "weather", "parameters": {"city": "Paris"}, "x": "}"}', {"city": "Paris"}),
        ('{"name": "weather", "arguments": "{\\"city\\": \\"Paris\\"}"}', {"city": "Paris"}),
        ('{"name": "weather", "arguments": {"city": "a\nb\\d"}}', {"city": "a\nb\\d"}),
        ('{"name": "weather", "arguments": {"days": [1', {"days": [1]}),
        ('{"name": "weather"}', {}),
    ],
)
def test_loose_calls(body, arguments):
    assert answer(HERMES, AUTO, f"<tool_call>{body}</tool_call>") == ("", "", [("weather", arguments)])


@pytest.mark.parametrize(
    "form", ["<tool_call>[{}]", "<tool_call>[{}]</tool_call>", "[{}]", "<|tool_call|>{}"]
)
def test_what_granite_writes(form):
    text = form.format('{"arguments": {"city": "Paris"}, "name": "weather"}')
    assert answer(GRANITE, AUTO, text) == ("", "", [("weather", {"city": "Paris"})])


@pytest.mark.parametrize(
    "text",
    ['[{"name": "Ada"}]', '{"name": "now", "arguments": 3}', "[1] says", " Use <tool_call> tags. ", "<tool_"],
)
def test_lookalikes_are_kept_whole(text):
    assert answer(GRANITE, AUTO, text) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 12\n", " 12\n"),
        ({"type": "number"}, "12", 12),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/properties/x"}, "12", 12),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({"type": "array"}, "['}', {'a': None}]", ["}", {"a": None}]),
        ({"type": "array"}, "[f()]", "[f()]"),
        ({}, "[1]", [1]),
    ],
)
def test_tagged_values_take_the_schemas_type(schema, text, value):
    tool = ToolSpec("f", {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}})
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert answer(FAMILIES["qwen-xml"].format(), OutputSpec((tool,)), call).calls == [("f", {"x": value})]


def test_the_prompt_says_whether_reasoning_is_open():
    assert answer(HERMES, OutputSpec(), "a</think>\n\nb", "<think>\n") == ("a", "b", [])
    assert answer(HERMES, OutputSpec(), "\na", "<think>\n\n</think>\n\n") == ("", "a", [])
    assert events(HERMES, OutputSpec(), "cut short ", "<think>") == [Reasoning("cut short")]


def test_the_plain_format_changes_nothing():
    plain, text = detect("{{ messages }}", {"<think>": 1}), " <think>a</think> <tool_call>\n"
    assert (plain.name, plain.has_tools, plain.markers) == ("plain", False, frozenset())
    assert plain.parser(OutputSpec(), "").push(text) == [Content(text)]


def test_harmony_keeps_a_preamble_apart_from_the_answer():
    family = FAMILIES["harmony"]
    text = f"<|channel|>commentary<|message|>Wait.<|end|>{family.thought}{family.says.format('Done.')}"
    assert answer(HARMONY, AUTO, text) == ("Hm.", "Wait.\n\nDone.", [])


def test_harmony_is_known_by_its_tokens():
    found = detect("", dict.fromkeys(FAMILIES["harmony"].tokens, 1))
    assert (found.name, found.has_tools) == ("harmony", False)
