"""What `expertd convert` writes: a safetensors file for each layer, their index, and a manifest."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from expertd.layers import settings
from expertd.layers.kinds import Found, Kind
from expertd.layers.reading.stored import floats, format_of
from expertd.layers.settings import Settings
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import FORMATS, INDEX, Checkpoint, read_json
from expertd.weights.experts import ExpertLayer, ExpertRegions
from expertd.weights.field_checks import require_types
from expertd_kernels import Activation, Format, Host

MANIFEST, FORMAT, VERSION = "expertd.json", "expertd-layers", 1
_ROLES = "gate", "up", "down", "gate_bias", "up_bias", "down_bias"


@dataclass(frozen=True)
class Entry:
    """A layer in the manifest. Its tensors are `NAME/experts/ROLE` and `NAME/router/ROLE`."""

    name: str
    kind: Kind
    settings: Settings

    def is_gated(self, checkpoint: Checkpoint) -> bool:
        return f"{self.name}/experts/gate" in checkpoint

    def experts(self, checkpoint: Checkpoint) -> ExpertLayer:
        count, intermediate_size, hidden_size = checkpoint.whole(f"{self.name}/experts/up", 3).shape
        output_size = checkpoint.whole(f"{self.name}/experts/down", 3).shape[1]
        shapes = [
            (intermediate_size, hidden_size),
            (intermediate_size, hidden_size),
            (output_size, intermediate_size),
            (intermediate_size,),
            (intermediate_size,),
            (output_size,),
        ]
        stacks = {
            role: checkpoint.region(name, count, *shape)
            for role, shape in zip(_ROLES, shapes, strict=True)
            if (name := f"{self.name}/experts/{role}") in checkpoint
        }
        experts = (
            ExpertRegions.of({role: one.item(n) for role, one in stacks.items()}) for n in range(count)
        )
        return ExpertLayer(Activation(self.settings["activation"]), tuple(experts))

    def router_names(self, checkpoint: Checkpoint) -> dict[str, str]:
        """Each tensor's name, by its role."""
        prefix = f"{self.name}/router/"
        return {name.removeprefix(prefix): name for name in checkpoint.names if name.startswith(prefix)}


def is_converted(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_manifest(folder: Path) -> list[Entry]:
    path = folder / MANIFEST
    content = read_json(path)
    if content.get("format") != FORMAT:
        raise ExpertdError(f"{path} was not written by `expertd convert`, whose format is {FORMAT}")
    if content.get("version") != VERSION:
        raise ExpertdError(
            f"{path} has format version {content.get('version')!r}; this expertd reads {VERSION}"
        )
    require_types(content, {"layers": [{"name": str, "kind": str, "settings": dict}]}, path)
    try:
        entries = [
            Entry(
                one["name"],
                Kind(one["kind"]),
                {k: settings.parse(k, v) for k, v in (one["settings"] or {}).items()},
            )
            for one in content["layers"] or ()
        ]
    except (KeyError, ValueError) as error:
        problem = error if isinstance(error, ValueError) else f"it has no {error}"
        raise ExpertdError(f"{path} is damaged: {problem}") from error
    if not entries or any(entry.kind is Kind.BLOCK for entry in entries):
        raise ExpertdError(f"{path} is damaged: none of its layers can be served")
    return entries


def write_manifest(folder: Path, entries: Iterable[Entry]) -> None:
    content = {"format": FORMAT, "version": VERSION, "layers": [vars(entry) for entry in entries]}
    (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n")


def write_layers(folder: Path, layers: Iterable[tuple[str, Found]]) -> None:
    """The same layers give the same bytes, so copies made on two hosts have one fingerprint."""
    entries, index = [], dict[str, str]()
    for number, (name, found) in enumerate(layers):
        weights = {role: values for role, values in found.experts.items() if not role.endswith("_bias")}
        narrow = len(formats := set(map(format_of, weights.values()))) == 1 and Format.FLOAT32 not in formats
        kept = {f"{name}/experts/{role}" for role in weights if narrow}
        tensors = {f"{name}/experts/{role}": values for role, values in found.experts.items()}
        tensors |= {f"{name}/router/{role}": values for role, values in found.router.items()}
        file = f"layer-{number:05}.safetensors"
        _write_safetensors(folder / file, tensors, kept)
        entries.append(Entry(name, found.kind, found.inferred))
        index |= dict.fromkeys(tensors, file)
    (folder / INDEX).write_text(json.dumps({"weight_map": index}, indent=2) + "\n")
    write_manifest(folder, entries)


def _write_safetensors(path: Path, tensors: Mapping[str, Host], kept: set[str]) -> None:
    """Tensors not `kept` in their format become float32. The library cannot write NumPy's bfloat16."""
    formats = {name: format_of(tensors[name]) if name in kept else Format.FLOAT32 for name in tensors}
    order, dtypes = sorted(tensors, key=lambda name: (name in kept, name)), {v: k for k, v in FORMATS.items()}
    header, end = {}, 0
    for name in order:
        start, end = end, end + tensors[name].size * formats[name].storage.itemsize
        header[name] = {
            "dtype": dtypes[formats[name]],
            "shape": tensors[name].shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            for part in tensors[name] if tensors[name].ndim == 3 else [tensors[name]]:  # an expert at a time
                if not np.isfinite(wide := floats(part)).all():
                    raise ExpertdError(f"{name} has values that are not finite in the checkpoint")
                file.write((part if name in kept else wide).tobytes())
        file.flush()
        os.fsync(file.fileno())
