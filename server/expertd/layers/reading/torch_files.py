"""Reads what `torch.save` wrote.

torch's own safe loader refuses a file with a config object in it, and its other one runs the file's code.
Here a pickle can name only dicts and tensors. Any other class or function becomes an inert `Opaque`.
"""

import io
import math
import mmap
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from expertd.layers.reading.stored import BFLOAT16, StateDict
from expertd_kernels import Host

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES: dict[str, Any] = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "BFloat16Storage": BFLOAT16,
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
    "ComplexFloatStorage": "<c8",
    "ComplexDoubleStorage": "<c16",
}
_MAX_DEPTH = 64
_MAX_EXPANDED = 1 << 22  # values, in a tensor that has more of them than its storage


class Opaque:
    """Takes whatever a pickle gives an object, and keeps its items and attributes."""

    contents: dict[Any, Any]

    def __new__(cls, *arguments: object, **options: object) -> "Opaque":
        self = super().__new__(cls)
        self.contents = dict(arguments[0]) if arguments and isinstance(arguments[0], dict) else {}
        return self

    def __setitem__(self, key: object, value: object) -> None:
        self.contents[key] = value

    def __setstate__(self, state: object) -> None:
        self.contents |= state if isinstance(state, dict) else {}

    def __call__(self, *arguments: object) -> "Opaque":
        return Opaque()

    def append(self, item: object) -> None:
        pass

    extend = add = append


@dataclass
class _Storage:
    dtype: np.dtype[Any]
    data: Host | None = None


@dataclass(eq=False)
class _Tensor:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self) -> Host | None:
        """None for a large tensor that repeats its values, as no weight does."""
        dtype, data = self.storage.dtype, self.storage.data
        if data is None:
            raise ValueError("a tensor's bytes are missing")
        if not all(
            type(number) is int and number >= 0 for number in (self.offset, *self.shape, *self.strides)
        ):
            raise ValueError("a tensor's sizes are not whole numbers")
        count, stored = math.prod(self.shape), len(data) // dtype.itemsize
        last = self.offset + sum(
            (size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)
        )
        if count and last >= stored:
            raise ValueError("a tensor reaches beyond its bytes")
        if count > max(stored, _MAX_EXPANDED):
            return None
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, data, self.offset * dtype.itemsize, strides)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, _Storage]) -> None:
        super().__init__(file, encoding="latin1")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        """Functions and classes are made afresh, since a pickle can set their attributes."""
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if name == "getattr":  # how a nested class is named
            return lambda *_: type("Opaque", (Opaque,), {})
        if module.partition(".")[0] == "torch":
            if name in _STORAGES:
                return name
            if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
                return lambda storage, offset, shape, strides, *_: _Tensor(storage, offset, shape, strides)
            if name.startswith("_rebuild_parameter"):
                return lambda data, *_: data
            if name.startswith("_rebuild_from_type"):
                return lambda rebuild, kind, arguments, state: rebuild(*arguments)
        return type("Opaque", (Opaque,), {})

    def persistent_load(self, id: Any) -> Any:
        if id[0] != "storage":
            return type("Opaque", (Opaque,), {})
        return self._storages.setdefault(str(id[2]), _Storage(np.dtype(_STORAGES.get(id[1], "u1"))))


def _load(file: io.BytesIO | mmap.mmap, storages: dict[str, _Storage]) -> Any:
    """The next pickle. The unpickler allocates whatever a length or a memo index says, so a scan is first."""
    start = file.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(cast(IO[bytes], file))):
        if opcode.name.endswith("PUT") and cast(int, argument) > count:
            raise ValueError(f"its pickle has a memo index of {argument}, after only {count} operations")
    size = file.tell() - start
    file.seek(start)
    return _Unpickler(io.BytesIO(file.read(size)), storages).load()


def read_zipped(path: Path, archive: zipfile.ZipFile, pickled: str) -> list[StateDict]:
    storages: dict[str, _Storage] = {}
    root = _load(io.BytesIO(archive.read(pickled)), storages)
    memory = np.memmap(path, np.uint8, "r")
    for key, storage in storages.items():
        member = archive.getinfo(f"{pickled.removesuffix('.pkl')}/{key}")
        if member.compress_type == zipfile.ZIP_STORED:
            name_and_extra = sum(struct.unpack_from("<HH", memory.data, member.header_offset + 26))
            start = member.header_offset + 30 + name_and_extra
            storage.data = memory[start : start + member.file_size]
        else:
            storage.data = np.frombuffer(archive.read(member), np.uint8)
    return list(_state_dicts(root, "", set()))


def read_legacy(path: Path) -> list[StateDict]:
    """Reads the format from before torch 1.6: five pickles, and then each storage's length and bytes."""
    storages: dict[str, _Storage] = {}
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    *_, root, keys = [_load(mapped, storages) for _ in range(5)]
    at, memory = mapped.tell(), np.frombuffer(mapped, np.uint8)
    for storage in (storages[key] for key in keys):
        size = struct.unpack_from("<q", memory.data, at)[0] * storage.dtype.itemsize
        storage.data = memory[at + 8 : at + 8 + size]
        at = at + 8 + size
    return list(_state_dicts(root, "", set()))


def _state_dicts(node: object, entry: str, seen: set[int], depth: int = 0) -> Iterator[StateDict]:
    """Every dict of tensors, under any wrappers. A whole saved module counts as its state dict."""
    items = node.contents if isinstance(node, Opaque) else node
    if isinstance(node, list | tuple):
        items = dict(enumerate(node))
    if not isinstance(items, dict) or id(node) in seen or depth > _MAX_DEPTH:
        return
    seen.add(id(node))
    named = dict(_module_tensors(items, "", ())) if "_modules" in items else items
    views = {str(key): value.view() for key, value in named.items() if isinstance(value, _Tensor)}
    if tensors := {key: view for key, view in views.items() if view is not None}:
        yield StateDict(entry, tensors)
    for key, value in named.items():
        yield from _state_dicts(value, f"{entry}.{key}".lstrip("."), seen, depth + 1)


def _module_tensors(
    module: dict[Any, Any], prefix: str, parents: tuple[int, ...]
) -> Iterator[tuple[str, object]]:
    """A module may hold one of its own `parents`."""
    parents = *parents, id(module)
    for kind in ("_parameters", "_buffers"):
        yield from ((prefix + name, value) for name, value in module.get(kind, {}).items())
    for name, child in module.get("_modules", {}).items() if len(parents) <= _MAX_DEPTH else ():
        if isinstance(child, Opaque) and id(child.contents) not in parents:
            yield from _module_tensors(child.contents, f"{prefix}{name}.", parents)
