"""Protobuf's wire format, one level at a time.

The library parses a whole message at once and holds the GIL: it copies every tensor, and builds an object for
each of millions of empty submessages. So the bulk is cut out first, and the library gets the small rest.
"""

import itertools

from google.protobuf.message import DecodeError

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_FIELDS = 256


def cut_fields(message: memoryview, *numbers: int) -> tuple[list[memoryview], dict[int, list[memoryview]]]:
    """Returns the other fields as they were encoded, and the payloads of the length-delimited `numbers`."""
    rest: list[memoryview] = []
    cut: dict[int, list[memoryview]] = {number: [] for number in numbers}
    at = 0
    for count in itertools.count():
        if at == len(message):
            break
        if count == _MAX_FIELDS:
            raise DecodeError(f"it has more than {_MAX_FIELDS} fields")
        tag, start = _varint(message, at)
        number, kind = divmod(tag, 8)
        if kind == _VARINT:
            end = _varint(message, start)[1]
        elif kind == _DELIMITED:
            size, start = _varint(message, start)
            end = start + size
        elif kind in (_FIXED32, _FIXED64):
            end = start + (4 if kind == _FIXED32 else 8)
        else:
            raise DecodeError(f"field {number} has wire type {kind}")
        if end > len(message):
            raise DecodeError(f"field {number} runs past its end")
        if kind == _DELIMITED and number in cut:
            cut[number].append(message[start:end])
        else:
            rest.append(message[at:end])
        at = end
    return rest, cut


def field_prefix(number: int, size: int) -> bytes:
    """What goes before the payload of a length-delimited field."""
    prefix = bytearray()
    for value in (8 * number + _DELIMITED, size):
        while value >= 128:
            prefix.append(128 | value & 127)
            value >>= 7
        prefix.append(value)
    return bytes(prefix)


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """Returns the value, and where it ends."""
    value = 0
    for index, byte in enumerate(message[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise DecodeError("a number has no end")
