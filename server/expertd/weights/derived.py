"""Folders that we derive from a user's files, and can derive again."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from expertd.runtime.errors import ExpertdError
from expertd.runtime.sizes import format_size


def root(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "expertd" / name


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


@contextlib.contextmanager
def building(target: Path, is_built: Callable[[Path], bool]) -> Iterator[Path]:
    """The folder appears whole or not at all."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(".part", f"{target.name}-", target.parent) as scratch,
            _locked(Path(scratch), fcntl.LOCK_SH),
        ):
            (folder := Path(scratch, "built")).mkdir()
            yield folder
            if not is_built(target):  # or another process has been quicker
                folder.rename(target)
    except OSError as error:
        raise ExpertdError(f"cannot write {target}: {error.strerror}") from error


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """One process at a time has this folder. The lock is on a file, which NFS shares between hosts."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = folder.with_name(f"{folder.name}.lock").open("a")
    except OSError as error:
        raise ExpertdError(f"cannot write {folder}: {error.strerror}; XDG_CACHE_HOME moves it") from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def require_room(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        sizes = f"{format_size(size)} are needed, and {format_size(free)} are free"
        raise ExpertdError(f"cannot write to {folder}: {sizes}; XDG_CACHE_HOME moves it")


def remove_unless_in_use(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
