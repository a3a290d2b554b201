"""A schema loses only the keywords that cannot be enforced, unless it is strict."""

import copy

import pytest

from expertd.api.structured_output.schemas import check_schema, enforceable

STRING = {"type": "string"}
LOOK_AHEAD = {"pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+$"}  # as in zod's e-mail addresses
CODE = STRING | {"pattern": "^[a-z]+$"}
LIST = {"type": "array", "items": CODE, "maxItems": 3}
DISJOINT = {"oneOf": [CODE, {"type": "integer"}]}


def holding(schema):
    """`pattern` and `not` are the names of properties here, and no keywords."""
    inner = {"type": "object", "properties": {"x": schema, "pattern": CODE, "not": DISJOINT}}
    return {"type": "object", "properties": {"user": inner}, "default": {"uniqueItems": True}}


@pytest.mark.parametrize(
    ("keyword", "given", "left"),
    [
        ("pattern", STRING | LOOK_AHEAD | {"format": "email"}, STRING | {"format": "email"}),
        ("pattern", LIST | {"items": STRING | LOOK_AHEAD}, LIST | {"items": STRING}),
        ("uniqueItems", LIST | {"uniqueItems": True}, LIST),
        ("format", CODE | {"format": "file-path"}, CODE),
        ("propertyNames", {"type": "object", "propertyNames": CODE}, {"type": "object"}),
        ("oneOf", {"oneOf": [STRING, CODE]}, {"anyOf": [STRING, CODE]}),
        ("not", {"anyOf": [{"not": {}}, CODE]}, {"anyOf": [{"enum": []}, CODE]}),
        ("patternProperties", {"patternProperties": {"^(?!a)": CODE}, "additionalProperties": False}, {}),
    ],
)
def test_only_that_keyword_is_dropped(keyword, given, left):
    schema = holding(given)
    before = copy.deepcopy(schema)
    assert enforceable(schema, strict=False) == holding(left)
    check_schema(holding(left))
    with pytest.raises(ValueError, match=f"{keyword} of the property 'user.x'"):
        enforceable(schema, strict=True)
    assert schema == before


def test_definitions_lose_keywords_too_and_properties_keep_their_order():
    def schema(extra):
        listed = {f"p{n}": CODE | ({} if n % 7 else extra) for n in range(40, 0, -1)}
        return {"$defs": {"User": {"type": "object", "properties": listed}}, "$ref": "#/$defs/User"}

    relaxed = enforceable(schema({"format": "path"}), strict=False)
    assert str(relaxed) == str(schema({}))
    with pytest.raises(ValueError, match=r"User\.p35"):
        enforceable(schema({"format": "path"}), strict=True)


@pytest.mark.parametrize("strict", [False, True])
def test_a_good_schema_is_kept_and_an_invalid_one_is_refused(strict):
    assert enforceable(holding(LIST), strict=strict) == holding(LIST)
    with pytest.raises(ValueError, match="Invalid type"):
        enforceable(holding({"type": "nothing", "uniqueItems": True}), strict=strict)


def test_a_hundred_look_aheads_are_found_in_time():
    listed = {f"p{n}": STRING | {"format": "email", "pattern": f"^(?!a{n})"} for n in range(100)}
    relaxed = enforceable({"properties": listed}, strict=False)
    assert relaxed == {"properties": dict.fromkeys(listed, STRING | {"format": "email"})}
