"""Lists and removes the derived copies. It knows them by their names, and touches nothing else."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from expertd.runtime.errors import ExpertdError
from expertd.weights import derived

_DIGEST = "[0-9a-f]{16}"
_COPY = re.compile(
    rf"(experts/{_DIGEST}-(?P<format>\w+)/v\d+|layers/{_DIGEST})-{_DIGEST}(?P<unfinished>-\w+\.part)?"
    rf"|(?P<fetched>fetched)/{_DIGEST}-{_DIGEST}-\d+"
)
_LOCK = re.compile(rf"(experts|layers)/{_DIGEST}(-\w+)?\.lock")


class CopyState(StrEnum):
    IN_USE = "in use"  # a process reads it or is writing it
    CURRENT = "current"  # the next start reuses it
    STALE = "stale"  # its source has changed or gone, or it records none
    LEFT_OVER = "left over"  # its writer did not finish


class DerivedCopy(NamedTuple):
    path: Path
    kind: str
    source: str | None
    size: int
    state: CopyState


def copies() -> list[DerivedCopy]:
    root, found = derived.root(), []
    for path in sorted((*root.glob("experts/*/*"), *root.glob("fetched/*"), *root.glob("layers/*"))):
        name = _COPY.fullmatch(str(path.relative_to(root)))
        if name and path.is_dir() and not path.is_symlink():
            record = derived.Provenance.read(path)
            if derived.is_in_use(path):
                state = CopyState.IN_USE
            elif name["unfinished"]:
                state = CopyState.LEFT_OVER
            else:
                state = CopyState.CURRENT if record and _is_current(record) else CopyState.STALE
            kind = f"{name['format']} experts" if name["format"] else name["fetched"] or "layers"
            size = _size(path, sparse=bool(name["fetched"]))
            found.append(DerivedCopy(path, kind, record.source if record else None, size, state))
    return found


def prune(*, current: bool = False) -> Iterator[DerivedCopy]:
    """Yields each copy that it has removed. `current` ones go too, on request."""
    for copy in copies():
        if copy.state is CopyState.IN_USE or (copy.state is CopyState.CURRENT and not current):
            continue
        try:
            with derived.locked(copy.path):
                shutil.rmtree(copy.path)
        except (BlockingIOError, FileNotFoundError):  # a server has just taken it, or replaced it
            continue
        except OSError as error:
            raise ExpertdError(f"cannot remove {copy.path}: {error.strerror}") from error
        yield copy
    _remove_empty_families()


def _is_current(record: derived.Provenance) -> bool:
    try:
        return all(derived.state_of(Path(name)) == state for name, state in record.states.items())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    except OSError:  # a source that this user cannot see may well be there
        return True


def _size(folder: Path, *, sparse: bool) -> int:
    size = 0
    with contextlib.suppress(FileNotFoundError):  # its writer has just finished
        for path in folder.rglob("*"):
            if path.is_file():
                state = path.lstat()
                size += state.st_blocks * 512 if sparse else state.st_size
    return size


def _remove_empty_families() -> None:
    root = derived.root()
    for lock in root.glob("*/*.lock"):
        if _LOCK.fullmatch(str(lock.relative_to(root))) and not any(lock.parent.glob(f"{lock.stem}-*")):
            with contextlib.suppress(OSError), derived.locked(lock):
                if (family := lock.with_suffix("")).exists():
                    family.rmdir()
                lock.unlink()
