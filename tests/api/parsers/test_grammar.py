"""Each family's grammars, through llguidance."""

import json

import jsonschema_rs
import pytest

from expertd.api.parsers import OutputSpec, ToolSpec, detect
from expertd.api.structured_output.schemas import check_schema
from tests.api.parsers.families import DSML, FAMILIES
from tests.support.formats import NOW, TOOLS, WEATHER, Vocabulary, answer

SMALL = {"type": "integer", "minimum": 0, "maximum": 9}
PLACE = {"type": "object", "properties": {"x": SMALL}, "required": ["x"], "additionalProperties": False}
TRIP = ToolSpec(
    "now_trip",
    {
        "type": "object",
        "$defs": {"place": PLACE, "mode": {"enum": ["bus", "bus stop", 3]}},
        "properties": {
            "to": {"$ref": "#/$defs/place"},
            "mode": {"$ref": "#/$defs/mode"},
            "via": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
            "code": {"type": "string", "pattern": "^[a-c]/[0-9]$"},
            "name": {"type": "string", "minLength": 1, "maxLength": 3},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        },
        "required": ["to", "mode"],
    },
    strict=True,
)
UNSUPPORTED = {"type": "object", "properties": {"x": {"type": "array", "uniqueItems": True}}}
each_family = pytest.mark.parametrize("name", FAMILIES)
WITH_AND_WITHOUT_TOKENS = [(name, True) for name in FAMILIES] + [
    (n, False) for n in FAMILIES if n != "harmony"
]


def accepts(name, spec, text, prompt=""):
    family = FAMILIES[name]
    return Vocabulary(family.tokens).accepts(family.format().grammar(spec, prompt), text)


@pytest.mark.parametrize(("name", "tokens"), WITH_AND_WITHOUT_TOKENS)
@pytest.mark.parametrize(
    "spec",
    [
        OutputSpec((TRIP, NOW), required=True),
        OutputSpec((TRIP,), required=True, parallel=False),
        OutputSpec((TRIP, NOW), schema=PLACE),
        OutputSpec((TRIP, NOW)),
    ],
    ids=["required", "named", "schema", "strict"],
)
def test_random_walks_parse_into_valid_answers(name, tokens, spec):
    family = FAMILIES[name]
    format, vocabulary = family.format(tokens=tokens), Vocabulary(family.tokens if tokens else ())
    # A walk would not find DeepSeek's tags by chance, since they are part text and part token.
    hints = ("<", "</", f"<{DSML}function_calls>", f"</{DSML}parameter>") if DSML in family.tokens else ()
    called = 0
    for seed in range(12):
        prompt = ("", "<think>\n", "</think>")[seed % 3]
        text = vocabulary.walk(format.grammar(spec, prompt), seed, family.tokens + hints)
        _, content, calls = answer(format, spec, text, prompt)
        called += len(calls)
        for tool, arguments in calls:
            assert arguments == {} if tool == "now" else jsonschema_rs.is_valid(TRIP.parameters, arguments), (
                text
            )
        if spec.required or (spec.schema and calls):
            assert calls and not content, text
        elif spec.schema:
            assert jsonschema_rs.is_valid(PLACE, json.loads(content)), text
    assert called


@each_family
def test_a_family_may_write_as_it_was_taught(name):
    family = FAMILIES[name]
    calls = family.calls.partition("<|call|>")[0]
    required, strict = OutputSpec(TOOLS, required=True), OutputSpec((WEATHER._replace(strict=True), NOW))
    for spec in (required, strict, OutputSpec(TOOLS, schema=PLACE)):
        assert accepts(name, spec, calls)
        assert accepts(name, spec, family.thought + calls)
        assert not accepts(name, spec, calls.replace("city", "town"))
    assert accepts(name, strict, family.says.format("Hello <b>"))
    assert not accepts(name, required, family.says.format("Hello"))
    assert not accepts(name, OutputSpec(TOOLS, required=True, parallel=False), family.calls)
    assert family.format().grammar(OutputSpec(TOOLS), "") == ""


@pytest.mark.parametrize("name", ["granite", "hermes"])
def test_a_strict_call_cannot_escape_by_spelling_out_its_mark(name):
    grammar = FAMILIES[name].format().grammar(OutputSpec((TRIP,)), "")
    assert not Vocabulary(("<unused>",) * 4).accepts(grammar, "So <tool_call>[1]")


@pytest.mark.parametrize(
    ("text", "allowed"),
    [('{"a": 1, "b": [2,3]}', True), ('{"a":1}', True), ('{"a":  1}', False), ("{\n}", False), ("[]", False)],
)
def test_whitespace_is_bounded(text, allowed):
    grammar = detect("", {}).grammar(
        OutputSpec(schema={"type": "object", "x-guidance": {"whitespace_flexible": True}}), ""
    )
    assert Vocabulary(()).accepts(grammar, text) == allowed


@each_family
def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced(name):
    family = FAMILIES[name]
    invalid = ToolSpec("weather", {"properties": {"x": {"type": "nothing"}}})
    assert accepts(name, OutputSpec((invalid, NOW), required=True), family.calls.partition("<|call|>")[0])
    with pytest.raises(ValueError, match=r"weather.*uniqueItems of the property 'x'"):
        family.format().grammar(OutputSpec((ToolSpec("weather", UNSUPPORTED, strict=True),)), "")


def chain(length):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$defs": links | {f"d{length}": SMALL}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    "schema",
    [
        UNSUPPORTED,
        {"type": "nothing"},
        {"$ref": "#/$defs/absent"},
        {"type": "string", "pattern": "("},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"const": float("nan")},
        {"const": "\ud800"},
        chain(30_000),
    ],
)
def test_a_bad_schema_gets_a_short_message(schema):
    with pytest.raises(ValueError, match=r"\A.{5,200}\Z"):
        check_schema(schema)


@pytest.mark.parametrize(
    ("schema", "message"), [({"$ref": "#"}, "no text satisfies it"), ({"type": "nothing"}, "Invalid type")]
)
def test_llguidance_still_words_its_errors_as_the_checker_expects(schema, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        check_schema(schema)


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    check_schema(chain(4000))


def test_a_plain_model_cannot_be_made_to_call():
    with pytest.raises(ValueError, match="tools"):
        detect("", {}).grammar(OutputSpec(TOOLS, required=True), "")


@each_family
def test_a_forced_tool_loses_only_the_keyword_that_cannot_be_enforced(name):
    listed = {"city": {"type": "string", "pattern": "^(?!x)"}, "days": SMALL} | UNSUPPORTED["properties"]
    spec = OutputSpec((ToolSpec("weather", WEATHER.parameters | {"properties": listed}), NOW), required=True)
    calls = FAMILIES[name].calls.partition("<|call|>")[0]
    assert accepts(name, spec, calls)
    assert not accepts(name, spec, calls.replace("2", "22"))
    assert not accepts(name, spec, calls.replace("city", "town"))


TREE = {
    "type": "object",
    "properties": {
        "pair": {"type": "array", "prefixItems": [SMALL, {"type": "boolean"}], "items": False},
        "some": {
            "type": "array",
            "items": {"enum": [True, None, [1], {"a": "b"}]},
            "minItems": 2,
            "maxItems": 3,
        },
        "counts": {"type": "object", "additionalProperties": SMALL},
        "word": {"type": "string", "pattern": "^a'b$"},
        "child": {"$ref": "#"},
    },
    "required": ["some"],
}


@pytest.mark.parametrize("name", ["gemma", "lfm2"])
def test_literals_follow_nested_and_recursive_schemas(name):
    family, spec = FAMILIES[name], OutputSpec((ToolSpec("f", TREE, True),), required=True, parallel=False)
    grammar, vocabulary = family.format().grammar(spec, ""), Vocabulary(family.tokens)
    seen = set()
    for seed in range(12):
        ((_, arguments),) = answer(family.format(), spec, vocabulary.walk(grammar, seed, family.tokens)).calls
        assert jsonschema_rs.is_valid(TREE, arguments), arguments
        seen |= arguments.keys()
    assert seen == TREE["properties"].keys()


def test_literals_refuse_a_strict_keyword_that_only_json_can_enforce():
    tool = ToolSpec("f", {"properties": {"x": {"type": "object", "maxProperties": 1}}})
    gemma, call = FAMILIES["gemma"].format(), "<|tool_call>call:f{x:{a:1,b:2}}<tool_call|>"
    assert accepts("gemma", OutputSpec((tool,), required=True), call)
    assert not accepts("gemma", OutputSpec((tool,), required=True), call.replace("x:", "y:"))
    with pytest.raises(ValueError, match="'x': maxProperties"):
        gemma.grammar(OutputSpec((tool._replace(strict=True),)), "")
