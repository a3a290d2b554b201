"""JSON schemas: whether llguidance can enforce one, and what one says of a tool's arguments."""

import contextlib
import functools
import json
from typing import Any

from expertd.api.structured_output.relaxation import relax
from expertd.api.structured_output.validation import check_grammar

Schema = dict[str, Any]

ANY_OBJECT: Schema = {"type": "object"}
# At most one space, and only after a separator: a small model that may write whitespace can do so for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": r",\x20?", "key_separator": r":\x20?"}
_COMPOSED = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MAX_BRANCHES = 1024


def json_rule(schema: Schema) -> str:
    """A Lark expression for the JSON texts that fit."""
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})


def check_schema(schema: Schema) -> None:
    """Raises ValueError if llguidance cannot compile it."""
    check_grammar(f"start: {json_rule(schema)}")


def enforceable(schema: Schema, *, strict: bool) -> Schema:
    """Returns the schema less the keywords that llguidance cannot enforce. The input is not changed.

    Raises ValueError if the schema is invalid, or if it is strict and has such a keyword, and TooComplex if
    that takes too long to find out.
    """
    relaxed, problem = _relaxed(json.dumps(schema))
    if problem and strict:
        raise ValueError(problem)
    return dict(json.loads(relaxed)) if problem else schema


@functools.lru_cache(256)
def _relaxed(text: str) -> tuple[str, str]:
    """Returns the JSON of what can be enforced, and a message about the first keyword that cannot."""
    schema = json.loads(text)
    with contextlib.suppress(ValueError):
        check_schema(schema)
        return text, ""
    if not (dropped := relax(schema, check_schema)):
        return text, ""
    first = dropped[0]
    subject = f"the property {'.'.join(first.path)!r}" if first.path else "the schema"
    return json.dumps(schema), f"the keyword {first.name} of {subject} is not supported"


def arguments_schema(parameters: Schema) -> Schema:
    """Returns the schema of a tool's arguments, closed to unlisted keys unless it allows them."""
    schema = parameters or {"properties": {}}
    if schema.get("type", "object") != "object":
        raise ValueError("its parameters must be of type object")
    listed, required = schema.get("properties"), schema.get("required", [])
    closed = (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in listed for key in required)
        and not _COMPOSED & schema.keys()
    )
    return ({"additionalProperties": False} if closed else {}) | schema | ANY_OBJECT


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema offers, each of one type or none, and nothing if they are too many.

    It takes invalid schemas too.
    """
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_BRANCHES):
        if not pending:
            return found
        if len(pending) > _MAX_BRANCHES:
            break
        node = pending.pop()
        if not isinstance(node, dict):
            found.append({})
        elif (options := _expand(node, root)) is not None:
            pending += reversed(options)
        elif "const" in node or isinstance(node.get("enum"), list):
            found += _constants(node)
        else:
            found.append(node)
    return []


def properties(root: Schema) -> Schema:
    """The schema of each argument."""
    listed = (branch.get("properties") for branch in branches(root, root))
    return {key: value for each in listed if isinstance(each, dict) for key, value in each.items()}


def listed_properties(shape: Schema) -> Schema:
    """The schema of each key that an object names and allows."""
    listed = dict.fromkeys(shape.get("required", []), True) | shape.get("properties", {})
    return {key: schema for key, schema in listed.items() if schema is not False}


def types(schema: Any, root: Schema) -> set[str]:
    """Returns the types that a schema allows, or an empty set if it allows any."""
    names = [branch.get("type") for branch in branches(schema, root)]
    return set(map(str, names)) if all(names) else set()


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _constants(node: Schema) -> list[Schema]:
    by_type: dict[str, list[Any]] = {}
    for value in [node["const"]] if "const" in node else node["enum"]:
        by_type.setdefault(type_of(value), []).append(value)
    return [
        {"type": name, "enum": values}
        for name, values in by_type.items()
        if node.get("type", name) in (name, "number" if name == "integer" else name)
    ]


def _expand(node: Schema, root: Schema) -> list[Schema] | None:
    for key, value in node.items():
        if key == "$ref":
            options = [_resolve(str(value), root)]
        elif not isinstance(value, list):
            continue
        elif key in ("anyOf", "oneOf") or (key == "allOf" and len(value) == 1):
            options = value
        elif key == "type":
            options = [{"type": str(name)} for name in value]
        else:
            continue
        rest = {other: node[other] for other in node if other != key}
        return [rest | option if isinstance(option, dict) else rest for option in options]
    return None


def _resolve(reference: str, root: Schema) -> Any:
    node: Any = root
    for step in reference.split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node
