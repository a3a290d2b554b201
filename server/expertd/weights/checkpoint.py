"""A safetensors checkpoint, read by byte range.

The safetensors library maps whole files, and what a process has touched then stays in its resident set.
"""

import hashlib
import json
import math
import os
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from expertd.runtime.errors import ExpertdError
from expertd.weights.field_checks import bad_value, is_name
from expertd.weights.layouts import LAYOUTS
from expertd.weights.regions import Region
from expertd_kernels import Format, Host

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
FORMATS = {"F32": Format.FLOAT32, "F16": Format.FLOAT16, "BF16": Format.BFLOAT16}
_MAX_HEADER = 100 << 20
_LFS_POINTER = b"version "  # how one starts
_SAMPLED_TENSORS, _SAMPLE_BYTES = 1024, 4096


class TensorEntry(NamedTuple):
    file: int
    offset: int
    nbytes: int
    dtype: str
    shape: tuple[int, ...]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ExpertdError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ExpertdError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ExpertdError(f"{path} does not hold a JSON object")
    return content


def weight_files(folder: Path) -> list[str]:
    """The files that make up the checkpoint, chosen as transformers does. Any other file is ignored."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX).exists():
        return [SINGLE_FILE]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ExpertdError(f"{folder / INDEX} has no weight_map")
    for name in shards.values():
        if not is_name(name):
            raise bad_value("each value of weight_map", folder / INDEX, "a file's name", name)
    return sorted(set(shards.values()))


def has_weight_files(folder: Path) -> bool:
    """They may be yet to download, or be Git LFS pointers."""

    def is_there(path: Path) -> bool:
        return path.is_file() and np.fromfile(path, np.uint8, len(_LFS_POINTER)).tobytes() != _LFS_POINTER

    return all(is_there(folder / name) for name in weight_files(folder))


class Shard:
    """One open file."""

    def __init__(self, path: Path, disposable: bool = False) -> None:
        self.path, self._disposable = path, disposable
        try:
            self.fd = os.open(path, os.O_RDONLY)
        except OSError as error:
            hint = " (weights must be in the safetensors format)" if path.name == SINGLE_FILE else ""
            raise ExpertdError(f"cannot read {path}: {error.strerror}{hint}") from error
        weakref.finalize(self, os.close, self.fd)
        self._opened = os.fstat(self.fd)

    def read(self, offset: int, into: Host) -> None:
        """Fills a byte array."""
        done = 0
        try:
            while done < len(into) and (count := os.preadv(self.fd, [into[done:].data], offset + done)):
                done += count
        except OSError as error:
            raise ExpertdError(f"cannot read {self.path}: {error.strerror}") from error
        self.check_unchanged()
        if done < len(into):
            raise ExpertdError(f"{self.path} is truncated; download it again")

    def check_unchanged(self) -> None:
        try:
            now = os.fstat(self.fd) if self._disposable else self.path.stat()
        except OSError as error:
            raise ExpertdError(
                f"{self.path} vanished while it was being served; restore it and restart"
            ) from error
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise ExpertdError(f"{self.path} changed while it was being served; restart the server")

    def entries(self, file: int) -> dict[str, TensorEntry]:
        prefix = np.zeros(8, np.uint8)
        self.read(0, prefix)
        start = 8 + int.from_bytes(prefix.tobytes(), "little")
        if start > _MAX_HEADER:
            pointer = prefix.tobytes() == _LFS_POINTER
            what = "a Git LFS pointer; run `git lfs pull`" if pointer else "not a safetensors file"
            raise ExpertdError(f"{self.path} is {what}")
        if start > self._opened.st_size:
            raise ExpertdError(f"{self.path} is truncated; download it again")
        header = np.empty(start - 8, np.uint8)
        self.read(8, header)
        try:
            tensors = json.loads(str(header.data, "utf-8")).items()
        except (ValueError, AttributeError, RecursionError) as error:
            raise ExpertdError(f"{self.path} has a damaged header; download it again") from error
        entries = {
            name: self._entry(name, one, file, start) for name, one in tensors if name != "__metadata__"
        }
        if any(entry.offset + entry.nbytes > self._opened.st_size for entry in entries.values()):
            raise ExpertdError(f"{self.path} is truncated; download it again")
        return entries

    def _entry(self, name: str, tensor: Any, file: int, start: int) -> TensorEntry:
        fields = tensor if isinstance(tensor, dict) else {}
        dtype, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
        if not is_name(name):
            field = "name"
        elif not is_name(dtype):
            field = "dtype"
        elif not _are_sizes(shape):
            field = "shape"
        elif not _are_sizes(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
            field = "data_offsets"
        else:
            return TensorEntry(file, start + offsets[0], offsets[1] - offsets[0], dtype, tuple(shape))
        raise ExpertdError(
            f"{self.path} has a damaged header, in the {field} of {name!r:.200}; download it again"
        )


def _are_sizes(values: Any) -> TypeGuard[list[int]]:
    return (
        isinstance(values, list)
        and len(values) <= 64
        and all(type(n) is int and 0 <= n < 2**63 for n in values)
    )


class Checkpoint:
    def __init__(self, path: Path, *, disposable: bool = False) -> None:
        """A `disposable` one may be deleted meanwhile, since its open files stay readable."""
        self.path = path
        self.shards, self._entries = self._open(disposable)
        if not self._entries:
            raise ExpertdError(f"the checkpoint in {path} holds no tensors")

    def _open(self, disposable: bool) -> tuple[list[Shard], dict[str, TensorEntry]]:
        shards = [Shard(self.path / name, disposable) for name in weight_files(self.path)]
        entries: dict[str, TensorEntry] = {}
        for file, shard in enumerate(shards):
            entries |= shard.entries(file)
        return shards, entries

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def names(self) -> Iterable[str]:
        return self._entries.keys()

    def describe(self, name: str) -> TensorEntry:
        if name not in self:
            raise ExpertdError(f"the checkpoint in {self.path} has no tensor {name}")
        return self._entries[name]

    def whole(self, name: str, dimensions: int | None = None) -> Region:
        """The tensor of that name, whatever its sizes."""
        shape = self._entries[name].shape if name in self else ()
        if name in self and (not all(shape) or len(shape) < (dimensions or 0)):
            raise ExpertdError(f"{name} in {self.path} cannot have shape {list(shape)}")
        return self.region(name, *shape[:dimensions])

    def check_unchanged(self) -> None:
        for shard in self.shards:
            shard.check_unchanged()

    @property
    def file_states(self) -> list[tuple[int, int]]:
        """Each file's size and time of modification."""
        return [(state.st_size, state.st_mtime_ns) for state in (os.fstat(one.fd) for one in self.shards)]

    def region(self, name: str, *shape: int, formats: Mapping[str, Format] = FORMATS) -> Region:
        """The tensor of that name, which must have that shape, and one of the types that `formats` maps."""
        entry = self.describe(name)
        if entry.dtype not in formats:
            raise ExpertdError(
                f"{name} is stored as {entry.dtype}, but config.json implies {' or '.join(formats)}"
            )
        if entry.shape != shape:
            raise ExpertdError(f"{name} has shape {list(entry.shape)}, but config.json implies {list(shape)}")
        region = Region(entry.file, entry.offset, shape, formats[entry.dtype])
        if region.nbytes != entry.nbytes:
            raise ExpertdError(f"{self.shards[entry.file].path} has a damaged header; download it again")
        return region

    def read(self, region: Region, into: Host | None = None) -> Host:
        """The tensor as stored, in the byte array `into` if that is given."""
        memory, shard = np.empty(region.nbytes, np.uint8) if into is None else into, self.shards[region.file]
        tensor = region.view(memory)

        def span(size: int) -> Host:
            shard.read(region.offset, stored := np.empty(size, np.uint8))
            return stored

        if region.is_contiguous:
            shard.read(region.offset, memory[: region.nbytes])
        elif region.layout:
            LAYOUTS[region.layout.partition(":")[0]](region, span, tensor)
        else:
            dtype, strides = region.format.storage, np.array(region.strides) * region.format.storage.itemsize
            stored = span(strides @ (np.array(region.shape) - 1) + dtype.itemsize)
            tensor[:] = np.ndarray(region.shape, dtype, stored, strides=strides.tolist())
        return tensor

    def read_floats(self, region: Region) -> Host:
        return region.format.widen(self.read(region))

    @cached_property
    def precision(self) -> str:
        """The format of most of the bytes."""
        sizes: Counter[str] = Counter()
        for entry in self._entries.values():
            sizes[entry.dtype] += entry.nbytes
        dtype = sizes.most_common(1)[0][0]
        return (FORMATS | {"F8_E4M3": Format.FLOAT8, "U8": Format.MXFP4}).get(dtype, dtype)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the layout, and of a sample of the weights that tells two fine-tunes apart."""
        entries = sorted(self._entries.items())
        digest = hashlib.blake2b(json.dumps(entries).encode(), digest_size=8)
        for _, entry in entries[:: math.ceil(len(entries) / _SAMPLED_TENSORS)]:
            sample = np.empty(min(entry.nbytes, _SAMPLE_BYTES), np.uint8)
            self.shards[entry.file].read(entry.offset + (entry.nbytes - len(sample)) // 2, sample)
            digest.update(sample.data)
        return digest.hexdigest()
