"""Folders that we derive from a user's files, and can derive again."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from expertd.runtime.errors import ExpertdError
from expertd.runtime.sizes import format_size

log = logging.getLogger("expertd")
RECORD = "provenance.json"
_CHECKED = "checked"  # an empty file, dated when the checksums last matched
_RECHECK_SECONDS = 7 * 24 * 3600  # a disk can change bits and leave the file's times alone
_TIME_RESOLUTION_SECONDS = 2  # of the coarsest file system


class Provenance(NamedTuple):
    """What a copy records of itself."""

    source: str
    states: dict[str, list[int]]  # of the source's files, when they were read
    checksums: dict[str, int]  # of its own files

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Copies from earlier releases have none."""
        with contextlib.suppress(OSError, ValueError):
            match json.loads((folder / RECORD).read_bytes()):
                case {"source": str(source), "states": dict(states), "checksums": dict(checksums)}:
                    return cls(source, states, checksums)
        return None

    def write(self, folder: Path) -> None:
        (folder / RECORD).write_text(json.dumps(self._asdict(), indent=2) + "\n")


class Lease:
    """A folder is in use for as long as this exists."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def root(name: str = "") -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "expertd" / name


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def state_of(path: Path) -> list[int]:
    state = path.stat()
    return [state.st_size, state.st_mtime_ns]


def obtain(
    folder: Path, family: Path, source: Path, files: Iterable[Path], write: Callable[[Path], None]
) -> Lease:
    """Makes `folder` a sound copy. The first process to ask checks or writes it, and the others wait.

    `files` are those of the source. Copies of their earlier versions have paths that start as `family` does.
    """
    with _exclusive(family):
        with contextlib.suppress(OSError):  # it is absent
            lease = Lease(folder)
            if _is_sound(folder):
                return lease
            del lease
            if (folder / RECORD).exists():
                log.warning("%s is damaged, and will be written again", folder)
            elif any(folder.iterdir()) and (is_in_use(folder) or not os.access(folder.parent, os.W_OK)):
                log.warning("%s has no checksums, and cannot be replaced now; it is not checked", folder)
                return Lease(folder)
            _remove_unsound(folder)
        for earlier in (*family.glob("*"), *family.parent.glob(f"{family.name}-*")):
            remove_unless_in_use(earlier)
        states = {str(path.absolute()): state_of(path) for path in files}
        with building(folder, Path.exists) as new:
            write(new)
            checksums = {path.name: _checksum(path) for path in new.iterdir()}
            Provenance(str(source.absolute()), states, checksums).write(new)
            return Lease(new)


def _remove_unsound(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except OSError as error:
        raise ExpertdError(f"cannot replace {folder}: {error.strerror}; XDG_CACHE_HOME moves it") from error


def _is_sound(folder: Path) -> bool:
    """Reads all of it, unless that was done lately and nothing has been written since."""
    if not (record := Provenance.read(folder)):
        return False
    started, stamp = time.time(), folder / _CHECKED
    try:
        written = max((folder / name).stat().st_ctime for name in (RECORD, *record.checksums))
        checked = stamp.stat().st_mtime if stamp.exists() else 0
        if max(written + _TIME_RESOLUTION_SECONDS, started - _RECHECK_SECONDS) < checked <= started:
            return True
        log.info("checking %s", folder)
        if any(_checksum(folder / name) != checksum for name, checksum in record.checksums.items()):
            return False
    except (OSError, ValueError):
        return False
    with contextlib.suppress(OSError):  # the cache may be read-only
        stamp.touch()
        os.utime(stamp, (started, started))
    return True


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        for chunk in iter(partial(file.read, 1 << 20), b""):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


@contextlib.contextmanager
def building(target: Path, is_built: Callable[[Path], bool]) -> Iterator[Path]:
    """The folder appears whole or not at all."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(".part", f"{target.name}-", target.parent) as scratch,
            locked(Path(scratch), fcntl.LOCK_SH),
        ):
            (folder := Path(scratch, "built")).mkdir()
            yield folder
            if not is_built(target):  # or another process has been quicker
                folder.rename(target)
    except OSError as error:
        remedy = "; XDG_CACHE_HOME moves it" if target.is_relative_to(root()) else ""
        raise ExpertdError(f"cannot write {target}: {error.strerror}{remedy}") from error


@contextlib.contextmanager
def _exclusive(family: Path) -> Iterator[None]:
    """The lock is on a file, which NFS shares between hosts. A read-only cache needs none."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            family.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(family.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
        yield


def require_room(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        sizes = f"{format_size(size)} are needed, and {format_size(free)} are free"
        raise ExpertdError(f"cannot write to {root()}: {sizes}; XDG_CACHE_HOME moves it")


def is_in_use(folder: Path) -> bool:
    with contextlib.suppress(OSError), locked(folder):
        return False
    return True


def remove_unless_in_use(folder: Path) -> None:
    with contextlib.suppress(OSError), locked(folder):
        shutil.rmtree(folder)


@contextlib.contextmanager
def locked(path: Path, how: int = fcntl.LOCK_EX | fcntl.LOCK_NB) -> Iterator[None]:
    """By default, it raises `BlockingIOError` if anyone has a lock."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
