"""Turns a library's files into a folder of layers: the user's own, or one in the cache."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from expertd.layers import folder as stored
from expertd.layers.folder import Entry
from expertd.layers.reading.finding import find_layers
from expertd.layers.reading.ranks import Files
from expertd.layers.settings import SettingOverrides
from expertd.runtime.errors import ExpertdError
from expertd.weights import derived
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.field_checks import in_one_line

log = logging.getLogger("expertd")
_leases: list[derived.Lease] = []  # for the life of the process


def settled(folder: Path, given: SettingOverrides) -> list[Entry]:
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


@in_one_line()
def convert(files: Files, output: Path, given: SettingOverrides) -> list[Entry]:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ExpertdError(f"{output} exists already; give a new folder")
    with derived.building(output, stored.is_converted) as folder:
        stored.write_layers(folder, find_layers(files))
        entries = settled(folder, given)
        stored.write_manifest(folder, entries)
    return entries


def cached(files: Files) -> Path:
    """A copy that workers read an expert at a time. It replaces those of the files' earlier versions."""
    paths = [path.resolve() for path in files.all]
    states = [(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(Path.stat, paths)]
    family = derived.root("layers") / derived.digest(paths)
    folder = family.with_name(f"{family.name}-{derived.digest([stored.VERSION, states])}")

    def write(into: Path) -> None:
        log.info("converting %s into %s", files.parts[0], folder)
        stored.write_layers(into, find_layers(files))

    _leases.append(derived.obtain(folder, family, paths[0], paths, write))
    return folder


def _are_identical(entry: Entry, checkpoint: Checkpoint) -> bool:
    up = checkpoint.whole(f"{entry.name}/experts/up", 3)
    first, others = checkpoint.read(up.item(0)), range(1, up.shape[0])
    return bool(others) and all((checkpoint.read(up.item(index)) == first).all() for index in others)
