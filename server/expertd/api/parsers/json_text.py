"""Finds where a JSON value ends, passing its text on as it comes."""

import json
import re
from typing import Any

from expertd.api.parsers.scanner import Reader, Scanner, Sink

_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_BETWEEN = re.compile(r'[^"{}\[\]<`]*')
_SCALAR = re.compile(r"[\w.+-]*")
_CLOSERS = {"{": "}", "[": "]"}
INVALID: Any = object()


def loads(text: str) -> Any:
    """The value, or INVALID. Python's NaN and infinities are not JSON."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return INVALID
    return value


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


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
            sink(dumps(character)[1:-1])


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
