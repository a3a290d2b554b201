"""Finds every MoE layer in a checkpoint's files."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from expertd.errors import ExpertdError
from expertd.layers.kinds import Found
from expertd.layers.reading import libraries, tutel
from expertd.layers.reading.files import read_file
from expertd.layers.reading.keys import Keys
from expertd.layers.reading.ranks import Files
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

Entries = dict[str, dict[str, Host]]


def find_layers(files: Files) -> Iterator[tuple[str, Found]]:
    """Each layer's name and weights, one at a time."""
    shared = dict(read_file(files.master)) if files.master else {}
    ranks = [_with(shared, dict(read_file(path))) for path in files.ranks]
    names: set[str] = set()
    for entry in sorted(ranks[0], key=lambda entry: entry not in _USUAL_ENTRIES):
        for prefix, anchor in _anchors(ranks[0][entry]):
            name = prefix[:-1] or "layer"
            name = f"{entry}.{name}" if name in names else name  # such as a running average's copy
            names.add(name)
            yield name, _read(anchor, [Keys(rank.get(entry, {}), prefix) for rank in ranks])
    if not names:
        raise ExpertdError(
            f"{files.ranks[0]} holds no layer of soft-moe-pytorch, st-moe-pytorch, Tutel, ScatterMoE or "
            "V-MoE's Soft MoE; for a language model, give its hub id or folder"
        )


def _with(shared: Entries, own: Entries) -> Entries:
    return {entry: shared.get(entry, {}) | tensors for entry, tensors in own.items()}


def _anchors(tensors: Mapping[str, Host]) -> list[tuple[str, str]]:
    """Each layer's prefix and the key that gave it away, in the order of their numbers."""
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
