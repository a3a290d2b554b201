"""Turns MODEL into a folder, and that into a model source. Nothing else chooses between kinds of model."""

import contextlib
from functools import partial
from pathlib import Path

from expertd.config.groups import ModelConfig
from expertd.layers.conversion import cached
from expertd.layers.folder import MANIFEST, is_converted
from expertd.layers.reading.ranks import Files, matching
from expertd.layers.settings import SettingOverrides
from expertd.models.families import FAMILIES
from expertd.models.native import NativeSource
from expertd.models.single_layers import LayersSource
from expertd.models.source import ModelSource
from expertd.runtime.errors import ExpertdError
from expertd.weights import hub
from expertd.weights.checkpoint import read_json
from expertd_kernels import Format

_CHECKPOINT_SUFFIXES = ".pt", ".pth", ".ckpt", ".npz", ".safetensors"


def open_source(folder: Path, config: ModelConfig, *, has_weights: bool = True) -> ModelSource:
    overrides = SettingOverrides.parse(config.set, config.preset)
    if is_converted(folder):
        if config.backend == "transformers":
            raise ExpertdError("--backend transformers is for language models, not for single layers")
        _refuse_to_quantize(config, "single layers")
        return LayersSource(folder, overrides)
    if config.set or config.preset:
        raise ExpertdError("--set and --preset are for single layers; a language model has its config.json")
    if config.backend == "native" or (config.backend == "auto" and _has_native_family(folder)):
        return NativeSource(
            folder, Format(config.quantize) if config.quantize else None, has_weights=has_weights
        )
    _refuse_to_quantize(config, "one that runs through transformers")
    from expertd.models.hf.source import TransformersSource  # it imports torch

    return TransformersSource(folder, has_weights=has_weights)


def locate(config: ModelConfig, *, weights: bool = True) -> Path:
    """Finds the folder to serve. A hub model that cannot be served is refused before its weights download."""
    model, revision = config.model, config.revision
    path = Path(model).expanduser()
    if revision and (path.exists() or matching(model)):
        raise ExpertdError(f"--revision is for a model on the hub, but {model} is on this host")
    if path.suffix.lower() == ".gguf":
        raise hub.gguf_refusal(model)
    if path.name == MANIFEST and path.is_file():
        return path.parent.resolve()
    if path.is_dir() and not is_converted(path) and not (path / "config.json").exists():
        if any(path.glob("*.gguf")):
            raise hub.gguf_refusal(model)
        raise ExpertdError(
            f"{model} has no config.json; for layers, name their file, or a quoted pattern of rank files"
        )
    if path.is_dir() or _is_part_of_language_model(path):
        return hub.locate(model)
    if paths := matching(model):
        return cached(Files.of(paths))
    if any(sign in model for sign in "*?[") or path.suffix in _CHECKPOINT_SUFFIXES:
        raise ExpertdError(f"no file matches {model}")
    return hub.locate(
        model, revision, weights=weights, check=partial(open_source, config=config, has_weights=False)
    )


def _has_native_family(folder: Path) -> bool:
    return str(read_json(folder / "config.json").get("model_type")) in FAMILIES


def _refuse_to_quantize(config: ModelConfig, what: str) -> None:
    if config.quantize:
        raise ExpertdError(f"--quantize is for language models of a native family, and not for {what}")


def _is_part_of_language_model(path: Path) -> bool:
    if path.is_file() and path.suffix == ".json":
        return True
    with contextlib.suppress(ExpertdError):
        return path.is_file() and "model_type" in read_json(hub.locate(str(path)) / "config.json")
    return False
