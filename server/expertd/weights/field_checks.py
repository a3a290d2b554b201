"""Checks the types of what a file holds, and words the reason for refusing it."""

import contextlib
import json
import reprlib
from collections.abc import Iterator
from typing import Any, TypeGuard

from expertd.runtime.errors import ExpertdError

_MAX_REASON = 800
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


def shown(value: object) -> str:
    """A value as JSON spells it, or the start of a large one."""
    return json.dumps(value) if value is None or isinstance(value, bool) else reprlib.repr(value)


def bad_value(name: str, origin: object, wanted: str, value: object) -> ExpertdError:
    return ExpertdError(f"{name} in {origin} must be {wanted}, not {shown(value)}")


def require_types(value: Any, schema: Any, origin: object, name: str = "") -> None:
    """A schema is a type, `[schema]` for a list, or `{key: schema}`, where `...` is any other key.

    A key may be absent or null, but for `...`. `float` takes whole numbers too, and `int` true and false.
    """
    kind = schema if isinstance(schema, type) else type(schema)
    accepted: Any = int | float if kind is float else kind
    if not isinstance(value, accepted):
        raise bad_value(name, origin, _TYPE_NAMES[kind], value)
    if isinstance(schema, list):
        (item,) = schema
        if {type(one) for one in value} != {item if isinstance(item, type) else None}:  # a vocabulary is long
            for index, one in enumerate(value):
                require_types(one, item, origin, f"{name}[{index}]")
    elif isinstance(schema, dict):
        for key, one in value.items():
            if ... in schema or (key in schema and one is not None):
                require_types(one, schema.get(key, schema.get(...)), origin, f"{name}.{key}" if name else key)


def is_name(text: object) -> TypeGuard[str]:
    """Whether it could name a tensor, a key or a file."""
    return isinstance(text, str) and text.isprintable() and len(text.encode()) < 256


@contextlib.contextmanager
def in_one_line() -> Iterator[None]:
    """A reason may quote a damaged file or a library, and so be of any length and have any character."""
    try:
        yield
    except ExpertdError as error:
        text = " ".join(filter(None, map(str.strip, str(error).splitlines())))
        if len(text) > _MAX_REASON:
            text = f"{text[: _MAX_REASON // 2]} ... {text[-_MAX_REASON // 4 :]}"
        error.args = ("".join(one if one.isprintable() else "?" for one in text),)
        raise
