"""Reads a tensor's `data` from JSON a slice at a time. As Python's lists, it would be 50 times as large."""

import json
import math
import re
import secrets
from collections.abc import Iterator

import numpy as np

from expertd.rpc import tensors
from expertd_kernels import Host

MAX_INPUTS = 8
_SLICE = 1 << 16
_MAX_DEPTH = 8
# An array with no string or object in it, and what follows it up to the next key or brace.
_DATA = re.compile(rb'"data"[ \t\r\n]*+:[ \t\r\n]*+(\[[^"{}:]*+)')
_MISPLACED = re.compile(rb"\[(?<=[^\[,]\[)|\][^\],]")
_NOT_SKELETON = bytes(set(range(256)) - set(b"[],"))
_NO_BRACKETS = bytes.maketrans(b"[]", b"  ")


def cut_arrays(content: bytes) -> tuple[bytes, dict[str, bytes]]:
    """Returns the JSON with `["KEY"]` in place of each array of scalars named `data`, and those by key."""
    rest, at = [], 0
    arrays: dict[str, bytes] = {}
    for found, _ in zip(_DATA.finditer(content), range(2 * MAX_INPUTS), strict=False):
        array = found[1][: found[1].rfind(b"]") + 1]
        if array and array.count(b"[") == array.count(b"]") and content[found.start() - 1] != ord("\\"):
            arrays[key := secrets.token_hex(8)] = array
            rest += [content[at : found.start(1)], b'["%s"]' % key.encode()]
            at = found.start(1) + len(array)
    return b"".join([*rest, content[at:]]), arrays


def read_array(name: str, array: bytes, shape: list[int], datatype: str) -> Host:
    """The array may be flat, or nested as the shape says. Raises ValueError."""
    dtype = tensors.dtype_of(name, datatype)
    wrong_type = ValueError(f"the data of {name} has values that are not of its datatype, {datatype}")
    if b'"' in array or b"{" in array:
        raise wrong_type
    if (found := _shape(array.translate(None, b" \t\r\n"))) is None:
        raise ValueError(f"the data of {name} is ragged, and so disagrees with its shape")
    if math.prod(found) != math.prod(shape) or (len(found) > 1 and found != shape):
        raise ValueError(f"{name} has shape {shape}, but its data has shape {found}")
    values, at = np.empty(math.prod(shape), dtype), 0
    for text in _slices(array) if values.size else ():
        try:
            part = np.array(json.loads(b"[0,%s]" % text)[1:])  # the 0 makes an empty slice an error
        except ValueError:
            raise ValueError(f"the data of {name} is not valid JSON") from None
        if part.dtype.kind not in {"f": "fiu", "b": "biu"}.get(dtype.kind, "iu"):
            raise wrong_type
        with np.errstate(over="ignore"):
            values[at : at + len(part)] = converted = part.astype(dtype)
        if dtype.kind != "f" and (converted != part).any():
            raise wrong_type
        at += len(part)
    return values.reshape(shape)


def _shape(compact: bytes) -> list[int] | None:
    """Returns the sizes that the first row of each level has, if all the other rows have them too."""
    skeleton = compact.translate(None, _NOT_SKELETON)
    depth = len(skeleton) - len(skeleton.lstrip(b"["))
    # One search would hold the GIL for too long.
    searches = (_MISPLACED.search(compact, at, at + _SLICE + 1) for at in range(0, len(compact), _SLICE))
    if depth > _MAX_DEPTH or any(searches):
        return None
    shape, row = list[int](), b""
    for level in range(1, depth + 1):
        length = skeleton.find(b"]" * level) + level - (depth - level)
        shape.insert(0, max((length - 1) // (len(row) + 1), 1))
        row = b"[" + (row + b",") * (shape[0] - 1) + row + b"]"
    if row != skeleton:
        return None
    is_empty = shape[-1] == 1 and len(skeleton) == len(compact)
    return [*shape[:-1], 0] if is_empty else shape


def _slices(array: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(array):
        comma = array.find(b",", start + _SLICE)
        end = len(array) if comma < 0 else comma
        yield array[start:end].translate(_NO_BRACKETS)
        start = end + 1
