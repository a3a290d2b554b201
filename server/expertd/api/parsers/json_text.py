"""Finds where a JSON value ends, passing its text on as it comes."""

import ast
import json
import re
from typing import Any

from expertd.api.parsers.scanner import Reader, Scanner, Sink

_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_BETWEEN = re.compile(r'[^"{}\[\]<`]*')
_SCALAR = re.compile(r"[\w.+-]*")
_CLOSERS = {"{": "}", "[": "]"}
_LONGEST_LITERAL = 1 << 15  # Python's parser takes 500 bytes for a character
INVALID: Any = object()
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Jinja writes them in a history


def loads(text: str) -> Any:
    """The value, or INVALID. Python's NaN and infinities are not JSON."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return INVALID
    return value


def loads_python(text: str) -> Any:
    """The list or dict that Python writes so, or INVALID."""
    if len(text) > _LONGEST_LITERAL:
        return INVALID
    try:
        value = ast.literal_eval(text.strip())
        return loads(dumps(value)) if isinstance(value, list | dict) else INVALID
    except (ValueError, TypeError, SyntaxError, MemoryError, OverflowError, RecursionError):
        return INVALID


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def escape(text: str) -> str:
    """Returns the text as it stands inside a JSON string."""
    return dumps(text)[1:-1]


def read_value(scanner: Scanner, sink: Sink) -> Reader[None]:
    first = yield from scanner.peek()
    if first == '"':
        yield from _read_string(scanner, sink)
    elif first in _CLOSERS:
        yield from _read_nested(scanner, sink)
    else:
        yield from scanner.run(_SCALAR, sink)


def read_text(scanner: Scanner) -> Reader[str]:
    pieces: list[str] = []
    yield from read_value(scanner, pieces.append)
    return "".join(pieces)


def _read_string(scanner: Scanner, sink: Sink) -> Reader[None]:
    """Escapes the raw line breaks and lone backslashes that models leave in strings."""
    sink(scanner.advance(1))
    while True:
        yield from scanner.run(_IN_STRING, sink)
        character = scanner.advance(1)
        if character in ('"', ""):
            sink(character)
            return
        if character == "\\" and (yield from scanner.peek()) in '"\\/bfnrtu':
            sink(character + scanner.advance(1))
        else:
            sink(escape(character))


def _read_nested(scanner: Scanner, sink: Sink) -> Reader[None]:
    """A tag or a fence outside a string ends the value, and the brackets that the model forgot are added."""
    closers: list[str] = []
    while character := (yield from scanner.peek()):
        if character == '"':
            yield from _read_string(scanner, sink)
        elif character in _CLOSERS:
            closers.append(_CLOSERS[character])
            sink(scanner.advance(1))
        else:
            scanner.advance(character == closers[-1])
            sink(closers.pop())
            if not closers:
                return
        yield from scanner.run(_BETWEEN, sink)
