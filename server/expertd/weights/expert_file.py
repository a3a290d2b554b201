"""A sparse file with a fixed place for each of a model's experts, and a checksum for each that it has."""

import bisect
import contextlib
import ctypes
import fcntl
import itertools
import os
import struct
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from expertd.runtime.errors import ExpertdError
from expertd.weights import derived
from expertd.weights.checkpoint import Shard
from expertd.weights.expert_pieces import PIECE_BYTES
from expertd.weights.experts import ExpertId, ExpertLayer, ExpertRegions, aligned, expert_ids
from expertd.weights.regions import StoredMatrix

NAME = "experts.bin"
_VERSION = 1  # raise it with any change to the file's layout
_BLOCK = 4096  # each expert starts at a multiple, so that a hole frees all of its blocks and no other's
_RECORD = struct.Struct("<?3xI")  # one for each expert at the file's start: whether it is there, its CRC-32
_PUNCH_HOLE = 0x01 | 0x02  # FALLOC_FL_KEEP_SIZE and FALLOC_FL_PUNCH_HOLE
_libc = ctypes.CDLL(None, use_errno=True)


class ExpertFile(Shard):
    """One process has it at a time. `layers` says where the experts lie in it, and an absent one is zeros."""

    def __init__(self, folder: Path, layers: Sequence[ExpertLayer]) -> None:
        """Raises BlockingIOError if another worker has it."""
        self.path = folder / NAME
        self._lease = derived.Lease(folder)
        self.fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self.fd)
        fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # on a file, which NFS shares between hosts
        self._changing = threading.Lock()

        self._keys = expert_ids([len(layer.experts) for layer in layers])
        self._numbers = {key: number for number, key in enumerate(self._keys)}
        self.sizes = {key: _packed_size(layers[key[0]].experts[key[1]]) for key in self._keys}
        rooms = map(_whole_blocks, self.sizes.values())
        records = _whole_blocks(len(self._keys) * _RECORD.size)
        self._starts = list(itertools.accumulate(rooms, initial=records))
        starts = iter(self._starts)
        self.layers = [
            replace(layer, experts=tuple(_packed_at(next(starts), expert) for expert in layer.experts))
            for layer in layers
        ]
        self.accept_changes()

    @classmethod
    def claim(cls, source: str, precision: str, version: object, layers: Sequence[ExpertLayer]) -> Self:
        """Opens the first of this model's files that no other worker has. Other versions' are removed."""
        root, family = derived.root("fetched"), derived.digest([source, precision])
        stem = f"{family}-{derived.digest([_VERSION, version])}"
        for earlier in root.glob(f"{family}-*"):
            if not earlier.name.startswith(stem):
                derived.remove_unless_in_use(earlier)
        number = 0
        while True:
            folder = root / f"{stem}-{number}"
            with _explained(folder):
                folder.mkdir(parents=True, exist_ok=True)
                try:
                    file = cls(folder, layers)
                except (BlockingIOError, FileNotFoundError):  # it is taken, or has just been pruned
                    number += 1
                    continue
                derived.Provenance(source, {}, {}).write(folder)
                return file

    def recover(self) -> list[ExpertId]:
        """Lists the experts that an earlier run finished, and frees what it left of any other."""
        found = []
        for key in self._keys:
            if self._checksum_of(key) is None:
                with self._change():
                    self._punch(key)
            else:
                found.append(key)
        return found

    def room_of(self, key: ExpertId) -> int:
        """The disk that it takes."""
        return _whole_blocks(self.sizes[key])

    def free_bytes(self) -> int:
        """On its disk."""
        disk = os.fstatvfs(self.fd)
        return disk.f_bavail * disk.f_frsize

    def expert_at(self, offset: int) -> ExpertId:
        return self._keys[bisect.bisect_right(self._starts, offset) - 1]

    def write(self, key: ExpertId, offset: int, data: bytes) -> None:
        with self._change():
            self._write_all(data, self._start_of(key) + offset)

    def commit(self, key: ExpertId, checksum: int) -> None:
        """Nothing is synced, since the next run checks each expert before it uses it."""
        with self._change():
            self._write_all(_RECORD.pack(True, checksum), self._record_at(key))

    def discard(self, key: ExpertId) -> None:
        with self._change():
            self._punch(key)
            if self._checksum_of(key) is not None:
                self._write_all(bytes(_RECORD.size), self._record_at(key))

    def is_sound(self, key: ExpertId) -> bool:
        checksum, start = 0, self._start_of(key)
        end = start + self.sizes[key]
        try:
            for at in range(start, end, PIECE_BYTES):
                checksum = zlib.crc32(os.pread(self.fd, min(PIECE_BYTES, end - at), at), checksum)
        except OSError:  # a bad sector is damage too
            return False
        return checksum == self._checksum_of(key)

    def has_changed(self) -> bool:
        """Whether another program has written to it."""
        with self._changing:
            return self._state() != self._left

    def accept_changes(self) -> None:
        """The caller must check each expert again."""
        with self._changing, _explained(self.path):
            os.ftruncate(self.fd, self._starts[-1])
            self._left = self._state()

    def check_unchanged(self) -> None:
        if self.has_changed():
            raise ExpertdError(f"{self.path} changed while it was being read; a restart repairs it")

    @contextlib.contextmanager
    def _change(self) -> Iterator[None]:
        """Our own writes do not count as changes, and do not hide another program's."""
        with self._changing, _explained(self.path):
            was_ours = self._state() == self._left
            try:
                yield
            finally:
                if was_ours:
                    self._left = self._state()

    def _state(self) -> tuple[int, int]:
        state = os.fstat(self.fd)
        return state.st_size, state.st_mtime_ns

    def _start_of(self, key: ExpertId) -> int:
        return self._starts[self._numbers[key]]

    def _record_at(self, key: ExpertId) -> int:
        return self._numbers[key] * _RECORD.size

    def _checksum_of(self, key: ExpertId) -> int | None:
        with _explained(self.path):
            record = os.pread(self.fd, _RECORD.size, self._record_at(key))
        is_there, checksum = _RECORD.unpack(record.ljust(_RECORD.size, b"\0"))
        return checksum if is_there else None

    def _write_all(self, data: bytes, offset: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self.fd, memoryview(data)[done:], offset + done)

    def _punch(self, key: ExpertId) -> None:
        span = map(ctypes.c_int64, (self._start_of(key), self.room_of(key)))
        if _libc.fallocate(self.fd, _PUNCH_HOLE, *span):
            code = ctypes.get_errno()
            raise OSError(code, f"its file system cannot punch holes ({os.strerror(code)})")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExpertdError(
            f"cannot keep fetched experts in {path}: {error.strerror}; "
            "XDG_CACHE_HOME moves them, and --fetch-cache limits them"
        ) from error


def _whole_blocks(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _packed_size(expert: ExpertRegions) -> int:
    return sum(aligned(region.nbytes) for region in expert.regions)


def _packed_at(start: int, expert: ExpertRegions) -> ExpertRegions:
    """The same tensors, as `read_pieces` gives them."""
    offsets = itertools.accumulate((aligned(region.nbytes) for region in expert.regions), initial=start)

    def packed(matrix: StoredMatrix) -> StoredMatrix:
        return StoredMatrix._make(
            part and replace(part, file=0, offset=next(offsets), strides=(), layout="") for part in matrix
        )

    return ExpertRegions(expert.gate and packed(expert.gate), packed(expert.up), packed(expert.down))
