"""Limits on what a JSON text may become, and the size of what it has become."""

import sys
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from expertd.api.http.errors import ApiError

MAX_CHARACTERS = 6_000_000  # of text that a request uses. Python may spend four bytes on each.
_MAX_DEPTH = 64
# What is counted, the bytes that mark it outside strings, and the most that a body may have.
_MAX_COUNTS = ("arrays and objects", b"[{", 1 << 18), ("keys", b":", 1 << 17), ("values", b",", 1_250_000)
_MAX_STRINGS = 1 << 19
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))
_NUMBER_BYTES = 32


def check_structure(content: bytes | bytearray) -> None:
    """Raises if parsing would build too much. A value of two bytes can take a hundred in Python."""
    marks = content.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    codes = np.frombuffer(marks, np.uint8)
    quotes = codes == ord('"')
    outside = codes[~(quotes | np.logical_xor.accumulate(quotes))].tobytes()
    counts = [(noun, sum(map(outside.count, signs)), most) for noun, signs, most in _MAX_COUNTS]
    for noun, count, most in [("strings", marks.count(b'"') // 2, _MAX_STRINGS), *counts]:
        if count > most:
            raise ApiError(400, f"The body has more than {most:,} {noun}.", reason="too_many_values")
    # A parser stops at the first bracket that closes nothing, so those past twice the limit do not matter.
    brackets = np.frombuffer(outside.translate(None, b":,")[: 1 << 19], np.uint8)
    if np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0) > _MAX_DEPTH:
        raise ApiError(400, f"The body's JSON is nested more than {_MAX_DEPTH} deep.", reason="too_deep")


class Extent(NamedTuple):
    memory: int  # in bytes. What is shared counts each time.
    characters: int  # in strings and keys
    nesting: int  # the sum of all values' depths, which indented JSON pays for


def measure(root: Any) -> Extent:
    """Walks JSON values, models and dataclasses."""
    memory = characters = nesting = depth = 0
    level = [root]
    while level:
        below: list[Any] = []
        nesting += depth * len(level)
        for value in level:
            kind = type(value)
            if kind is int or kind is float:
                memory += _NUMBER_BYTES
            elif value is not None and kind is not bool:
                memory += sys.getsizeof(value)
                if kind is str:
                    characters += len(value)
                elif isinstance(value, dict):
                    below += value
                    below += value.values()
                elif isinstance(value, list | tuple):
                    below += value
                elif isinstance(value, BaseModel):
                    memory += sys.getsizeof(vars(value)) + sys.getsizeof(value.model_fields_set)
                    below += filter(None, (value.model_extra, *vars(value).values()))
                elif is_dataclass(value):
                    below += vars(value).values()
        level, depth = below, depth + 1
    return Extent(memory, characters, nesting)
