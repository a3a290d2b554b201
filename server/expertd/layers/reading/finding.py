"""Finds every MoE layer in a checkpoint's files."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from expertd.layers.kinds import Found
from expertd.layers.reading import libraries, tutel
from expertd.layers.reading.files import read_file
from expertd.layers.reading.keys import Keys
from expertd.layers.reading.ranks import Files, in_order
from expertd.runtime.errors import ExpertdError
from expertd_kernels import Host

# A key that only that library has. The first that fits counts, and a layer within another is not one.
_READERS: dict[str, Callable[[Keys], Found]] = {
    "moe_prenorm.gamma": libraries.st_block,
    "gate.to_gates.weight": libraries.st,
    "slot_embeds": libraries.soft,
    "to_slot_embeds.0.weight": libraries.dynamic_soft,
    "output_experts.weight": libraries.scatter,
    "Router/mu": libraries.vmoe,
}
_USUAL_ENTRIES = "", "model", "state_dict", "model_state_dict", "module"
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
_OPTIMIZER = re.compile(r"(^|[./])(opt_state|optimizer)[./]")
log = logging.getLogger("expertd")

Entries = dict[str, dict[str, Host]]


def find_layers(files: Files) -> Iterator[tuple[str, Found]]:
    """Each layer's name and weights, one at a time."""
    ranks = _ranks(files)
    names = set[str]()
    for entry in sorted(
        ranks[0], key=lambda entry: (bool(_AVERAGE.search(entry)), entry not in _USUAL_ENTRIES)
    ):
        secondary = bool(names)
        for prefix, anchor in _anchors(ranks[0][entry]):
            if _OPTIMIZER.search(f"{entry}.{prefix}"):
                continue
            name = prefix[:-1] or "layer"
            name = f"{entry}.{name}" if name in names or (secondary and _AVERAGE.search(entry)) else name
            try:
                found = _read(anchor, [Keys(rank.get(entry, {}), prefix) for rank in ranks])
            except ExpertdError as error:
                if not secondary:
                    raise
                skipped = prefix[:-1] or "the layer"
                log.warning("leaving out %s in the checkpoint's entry %s: %s", skipped, entry, error)
                continue
            names.add(name)
            yield name, found
    if not names:
        raise ExpertdError(
            f"{files.parts[0]} holds no layer of soft-moe-pytorch, st-moe-pytorch, Tutel, ScatterMoE or "
            "V-MoE's Soft MoE; for a language model, give its hub id or folder"
        )


def _ranks(files: Files) -> list[Entries]:
    """Files that have no key in common are shards of one rank."""
    parts = {path: dict(read_file(path)) for path in files.parts}
    keys = [(entry, key) for part in parts.values() for entry, tensors in part.items() for key in tensors]
    shared = dict(read_file(files.master)) if files.master else {}
    if len(parts) > 1 and len(set(keys)) == len(keys):
        return [_merged(shared, *parts.values())]
    order = list(parts)
    if any(key.endswith(tutel.ANCHORS) for _, key in keys):
        flat = any(key.endswith(tutel.ANCHORS[1]) for _, key in keys)  # its shapes tell nothing
        order = in_order(order, self_evident=not flat)
    return [_merged(shared, parts[path]) for path in order]


def _merged(*parts: Entries) -> Entries:
    merged: Entries = {}
    for entry, tensors in (item for part in parts for item in part.items()):
        merged.setdefault(entry, {}).update(tensors)
    return merged


def _anchors(tensors: Mapping[str, Host]) -> list[tuple[str, str]]:
    """Returns each layer's prefix and the key that identified it, in numeric order."""
    found: dict[str, str] = {}
    for anchor in [*_READERS, *tutel.ANCHORS]:
        for prefix in (key.removesuffix(anchor) for key in tensors if key.endswith(anchor)):
            in_block = found.get(prefix.removesuffix("moe.")) == "moe_prenorm.gamma"
            if prefix[-1:] in ("", ".", "/") and not in_block:
                found.setdefault(prefix, anchor)
    return sorted(
        found.items(), key=lambda entry: re.sub(r"\d+", lambda digits: digits[0].zfill(9), entry[0])
    )


def _read(anchor: str, ranks: Sequence[Keys]) -> Found:
    if anchor in tutel.ANCHORS:
        return tutel.tutel(ranks)
    if len(ranks) > 1:
        raise ExpertdError(
            f"the pattern matches {len(ranks)} files, but only Tutel's layers are split by rank"
        )
    return _READERS[anchor](ranks[0])
