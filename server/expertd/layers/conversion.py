"""Turns a library's files into a folder of layers: the user's own, or one in the cache."""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from expertd.errors import ExpertdError
from expertd.layers import folder as stored
from expertd.layers.folder import Entry
from expertd.layers.reading.finding import find_layers
from expertd.layers.reading.ranks import Files
from expertd.layers.settings import Given
from expertd.models.checkpoint import Checkpoint

log = logging.getLogger("expertd")


def settled(folder: Path, given: Given) -> list[Entry]:
    """The layers with all their settings. It says which of those are assumed."""
    entries, checkpoint = stored.read_manifest(folder), Checkpoint(folder)
    given.check({entry.name: entry.kind for entry in entries})
    resolved, assumptions = [], defaultdict(list)
    for entry in entries:
        checkpoint.whole(f"{entry.name}/experts/up", 3)  # the manifest may have been edited
        settings, assumed = given.resolve(
            entry.name, entry.kind, entry.settings, gated=entry.is_gated(checkpoint)
        )
        gates = {role.partition(".")[0] for role in entry.router_names(checkpoint)}
        if "gate_index" in settings and str(settings["gate_index"]) not in gates:
            raise ExpertdError(
                f"gate_index is {settings['gate_index']}, but {entry.name} has {len(gates)} gates"
            )
        if _are_identical(entry, checkpoint):
            log.warning("all experts of %s are identical: training has probably averaged them", entry.name)
        resolved.append(replace(entry, settings=settings))
        assumptions[" ".join(f"{name}={str(value).lower()}" for name, value in assumed.items())].append(
            entry.name
        )
    for assumed_text, names in assumptions.items():
        if assumed_text:
            log.warning("assuming %s for %s; --set changes that", assumed_text, ", ".join(names))
    return resolved


def convert(files: Files, output: Path, given: Given) -> list[Entry]:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ExpertdError(f"{output} exists already; give a new folder")
    with _building(output) as folder:
        stored.write_layers(folder, find_layers(files))
        entries = settled(folder, given)
        stored.write_manifest(folder, entries)
    return entries


def cached(files: Files) -> Path:
    """A copy that workers read an expert at a time. It replaces those of the files' earlier versions."""
    paths = [path.resolve() for path in files.all]
    states = [(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(Path.stat, paths)]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "expertd/layers"
    folder = root / f"{_digest(paths)}-{_digest([stored.VERSION, states])}"
    if not stored.is_converted(folder):
        for earlier in root.glob(f"{_digest(paths)}-*"):
            _remove_unless_in_use(earlier)
        log.info("converting %s into %s", files.parts[0], folder)
        with _building(folder) as building:
            stored.write_layers(building, find_layers(files))
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)  # for the life of the process
    return folder


def _are_identical(entry: Entry, checkpoint: Checkpoint) -> bool:
    up = checkpoint.whole(f"{entry.name}/experts/up", 3)
    first, others = checkpoint.read(up.item(0)), range(1, up.shape[0])
    return bool(others) and all((checkpoint.read(up.item(index)) == first).all() for index in others)


@contextlib.contextmanager
def _building(target: Path) -> Iterator[Path]:
    """The folder appears whole or not at all."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".part", f"{target.name}-", target.parent) as scratch:
            lock = os.open(scratch, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_SH)
                (folder := Path(scratch, "layers")).mkdir()
                yield folder
                if not stored.is_converted(target):  # or another process has been quicker
                    folder.rename(target)
            finally:
                os.close(lock)
    except OSError as error:
        raise ExpertdError(f"cannot write {target}: {error.strerror}") from error


def _remove_unless_in_use(folder: Path) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(descriptor)


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
