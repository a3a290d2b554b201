"""Parses the header of one GGUF file.

`gguf.GGUFReader` maps the whole file and makes arrays of every string: 9 s and 500 MiB for Qwen's vocabulary.
"""

import math
import struct
from collections.abc import Iterable
from functools import cache
from typing import Any, BinaryIO, NamedTuple

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import FORMATS, TensorEntry
from expertd.weights.field_checks import is_name, require_types
from expertd_kernels import Format

MAGIC = b"GGUF"
TYPES = FORMATS | {format.traits.gguf: format for format in Format if format.traits.gguf}
_VERSIONS = 2, 3  # the third differs only in allowing big-endian files
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_STRING, _MAX_ITEMS = 1 << 26, 1 << 21  # the largest vocabulary has a quarter as many merges
_MAX_TEXT = 1 << 22  # a longer string, such as a whole tokenizer.json, is of no use to us
_MAX_NAMES = 1 << 17  # of keys, and of tensors
_SCHEMA = dict.fromkeys(("general.alignment", "split.no", "split.count", "split.tensors.count"), int)
_DEFAULT_ALIGNMENT = 32


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]  # each shape counts values, and has the columns last


def read_header(stream: BinaryIO, name: str, file: int = 0, *, vocabulary: bool = False) -> GgufHeader:
    """Leaves the tokenizer's arrays out, unless it is asked for the `vocabulary`."""
    parser = _Parser(stream, name)
    try:
        parser.check_version()
        tensor_count, key_count = parser.length(_MAX_NAMES), parser.length(_MAX_NAMES)
        metadata = {}
        for _ in range(key_count):
            key, (kind,) = parser.name(), parser.numbers("I")
            if vocabulary or kind != _ARRAY or not key.startswith("tokenizer."):
                metadata[key] = parser.value(kind)
            else:
                parser.skip_array()
        tensors = dict(parser.tensor(file) for _ in range(tensor_count))
        require_types(metadata, _SCHEMA, name)
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        start = stream.tell() + -stream.tell() % alignment
        _check_packed(tensors.values(), alignment)
    except struct.error as error:
        raise ExpertdError(f"{name} is truncated; download it again") from error
    except (ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError) as error:
        raise ExpertdError(f"{name} has a damaged header; download it again") from error
    return GgufHeader(
        metadata, {key: one._replace(offset=start + one.offset) for key, one in tensors.items()}
    )


def _check_packed(tensors: Iterable[TensorEntry], alignment: int) -> None:
    """A gap or an overlap means that an offset, a shape or a type is wrong."""
    end: int | None = 0
    for tensor in sorted(tensors, key=lambda one: (one.offset, one.nbytes)):
        if end not in (None, tensor.offset):
            raise ValueError(tensor.offset)
        end = tensor.offset + tensor.nbytes + -tensor.nbytes % alignment if tensor.dtype in TYPES else None


class _Parser:
    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._read, self._name = stream.read, name

    def check_version(self) -> None:
        start = self._read(8)
        if start == b"version ":
            raise ExpertdError(f"{self._name} is a Git LFS pointer; run `git lfs pull`")
        if not MAGIC.startswith(start[:4]):
            raise ExpertdError(f"{self._name} is not a GGUF file")
        (version,) = struct.unpack("<4xI", start)
        if version and not version & 0xFFFF:
            raise ExpertdError(f"{self._name} is big-endian; use a little-endian file")
        if version not in _VERSIONS:
            raise ExpertdError(f"{self._name} is GGUF version {version}; use a file of version 2 or 3")

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(layout := f"<{count}{code}", self._read(struct.calcsize(layout)))

    def length(self, limit: int) -> int:
        length: int = struct.unpack("<Q", self._read(8))[0]
        if length > limit:
            raise ValueError(length)
        return length

    def string(self) -> str:
        content = self._read(self.length(_MAX_STRING))
        return content.decode(errors="replace") if len(content) <= _MAX_TEXT else ""

    def name(self) -> str:
        content = self._read(length := self.length(_MAX_TEXT))
        if not is_name(name := struct.unpack(f"{length}s", content)[0].decode()) or not name:
            raise ValueError(length)
        return name

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(_NUMBERS[kind])[0]
        (kind,), count = self.numbers("I"), self.length(_MAX_ITEMS)
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], count))
        return [self.value(kind) for _ in range(count)]

    def skip_array(self) -> None:
        (kind,), count = self.numbers("I"), self.length(_MAX_ITEMS)
        if kind != _STRING:
            self._read(count * struct.calcsize(_NUMBERS[kind]))
            return
        for _ in range(count):
            self._read(self.length(_MAX_STRING))

    def tensor(self, file: int) -> tuple[str, TensorEntry]:
        name, (dimensions,) = self.name(), self.numbers("I")
        if not 1 <= dimensions <= 4:
            raise ValueError(dimensions)
        columns, *rows = self.numbers("Q", dimensions)
        (number,), (offset,) = self.numbers("I"), self.numbers("Q")
        dtype = _type_names().get(number, f"type {number}")
        if not (format := TYPES.get(dtype)):  # Its size is unknown. It is refused if the model needs it.
            return name, TensorEntry(file, offset, 0, dtype, (*reversed(rows), columns))
        if columns % format.traits.values:
            raise ValueError(columns)
        nbytes = math.prod(rows) * format.row_items(columns) * format.storage.itemsize
        return name, TensorEntry(file, offset, nbytes, dtype, (*reversed(rows), columns))


@cache
def _type_names() -> dict[int, str]:
    from gguf import GGMLQuantizationType

    return {one.value: one.name for one in GGMLQuantizationType}
