"""Turns MODEL into a path, and that into a model source. Nothing else chooses between kinds of model."""

import contextlib
from functools import partial
from pathlib import Path

from expertd.config.groups import ModelConfig
from expertd.layers.conversion import cached
from expertd.layers.folder import MANIFEST, is_converted
from expertd.layers.reading.ranks import Files, matching
from expertd.layers.settings import SettingOverrides
from expertd.models.families import family_named
from expertd.models.gguf.source import GgufSource
from expertd.models.native import NativeSource
from expertd.models.single_layers import LayersSource
from expertd.models.source import ModelSource
from expertd.runtime.errors import ExpertdError, NotNative
from expertd.weights import hub
from expertd.weights.checkpoint import INDEX, SINGLE_FILE, read_json
from expertd.weights.field_checks import in_one_line
from expertd.weights.gguf.container import choose_in, first_part, ggufs_in, is_gguf
from expertd.weights.gguf.download import locate_in
from expertd.weights.gguf.file_names import has_gguf_suffix, models_among
from expertd_kernels import Format

_CHECKPOINT_SUFFIXES = ".pt", ".pth", ".ckpt", ".npz", ".safetensors"
_ADAPTER = "adapter_config.json"


@in_one_line()
def open_source(path: Path, config: ModelConfig, *, has_weights: bool = True) -> ModelSource:
    overrides = SettingOverrides.parse(config.set, config.preset)
    if is_converted(path):
        if config.backend == "transformers":
            raise ExpertdError("--backend transformers is for language models, not for single layers")
        _refuse_to_quantize(config, "single layers")
        return LayersSource(path, overrides)
    if config.set or config.preset:
        raise ExpertdError("--set and --preset are for single layers; a language model has its config.json")
    expert_format = Format(config.quantize) if config.quantize else None
    if is_gguf(path):
        if config.backend == "transformers":
            raise ExpertdError(
                "--backend transformers is for safetensors checkpoints, and not for GGUF files"
            )
        return GgufSource(path, expert_format, has_weights=has_weights)
    if config.backend == "native" or (config.backend == "auto" and _has_native_family(path)):
        try:
            return NativeSource(path, expert_format, has_weights=has_weights)
        except NotNative:
            if config.backend == "native":
                raise
    _refuse_to_quantize(config, "one that runs through transformers")
    from expertd.models.hf.source import TransformersSource  # it imports torch

    return TransformersSource(path, has_weights=has_weights)


@in_one_line()
def locate(config: ModelConfig, *, weights: bool = True) -> Path:
    """Finds the folder or GGUF file to serve. A hub model is refused, if need be, before its download."""
    model, wanted = _split_quant(config.model)
    path = Path(model).expanduser()
    if config.revision and (path.exists() or matching(model)):
        raise ExpertdError(f"--revision is for a model on the hub, but {model} is on this host")
    if (path / _ADAPTER).is_file() and not wanted and not _holds_only_ggufs(path):
        raise _adapter_error(model)
    if path.is_dir() and (wanted or _holds_only_ggufs(path)):
        return choose_in(path, wanted)
    if path.is_file() and is_gguf(path):
        return first_part(path)
    if path.name == MANIFEST and path.is_file():
        return path.parent.resolve()
    if path.is_dir() and not is_converted(path) and not (path / "config.json").exists():
        raise ExpertdError(
            f"{model} has no config.json and no GGUF model; "
            "for layers, name their file, or a quoted pattern of rank files"
        )
    if path.is_dir() or _is_part_of_language_model(path):
        return hub.locate(model)
    if paths := matching(model):
        return _one_gguf(model, paths) if is_gguf(paths[0]) else cached(Files.of(paths))
    if any(sign in model for sign in "*?[") or path.suffix in _CHECKPOINT_SUFFIXES:
        raise ExpertdError(f"no file matches {model}")
    return _locate_on_hub(config, model, wanted, weights)


def within(model_path: Path, config: ModelConfig) -> Path:
    """What to serve, given --model-path."""
    if model_path.is_dir() and _holds_only_ggufs(model_path):
        wanted = _split_quant(config.model)[1]
        return choose_in(
            model_path, wanted or (Path(config.model).name if has_gguf_suffix(config.model) else "")
        )
    return first_part(model_path) if is_gguf(model_path) else model_path


def _locate_on_hub(config: ModelConfig, model: str, wanted: str, weights: bool) -> Path:
    check = partial(open_source, config=config, has_weights=False)
    is_path = model.startswith((".", "/", "~"))
    if has_gguf_suffix(model) and not wanted:
        if is_path or model.count("/") < 2 or Path(model.partition("/")[0]).is_dir():
            raise ExpertdError(f"{model} does not exist")
        owner, name, wanted = model.split("/", 2)
        model = f"{owner}/{name}"
    if not is_path and model.count("/") <= 1:
        snapshot = hub.snapshot_of(model, config.revision)
        if _ADAPTER in snapshot.files and not models_among(snapshot.files):
            raise _adapter_error(model)
        if wanted or (models_among(snapshot.files) and not {INDEX, SINGLE_FILE} & set(snapshot.files)):
            return locate_in(snapshot, wanted, weights=weights, check=check)
    return hub.locate(model, config.revision, weights=weights, check=check)


def _adapter_error(model: str) -> ExpertdError:
    return ExpertdError(
        f"{model} holds a LoRA adapter; merge it into its base model with PEFT's merge_and_unload(), "
        f"and serve the result from a folder without {_ADAPTER}"
    )


def _split_quant(model: str) -> tuple[str, str]:
    """`REPO:QUANT` or `FOLDER:QUANT`. A path may have a colon of its own."""
    if Path(model).expanduser().exists() or matching(model):
        return model, ""
    model = model.removeprefix("hf.co/")  # as Ollama spells it
    place, colon, wanted = model.rpartition(":")
    if colon and Path(place).expanduser().is_file():
        raise ExpertdError(f"{place} is one file, so leave out :{wanted}")
    is_absent = place.startswith((".", "/", "~")) and not Path(place).expanduser().exists()
    return (model, "") if not colon or is_absent else (place, wanted)


def _holds_only_ggufs(folder: Path) -> bool:
    has_safetensors = (folder / INDEX).exists() or (folder / SINGLE_FILE).exists()
    return not has_safetensors and not is_converted(folder) and bool(ggufs_in(folder))


def _one_gguf(pattern: str, paths: list[Path]) -> Path:
    first, *others = sorted(set(map(first_part, paths)))
    if others:
        raise ExpertdError(f"{pattern} matches several GGUF models; name one")
    return first


def _has_native_family(folder: Path) -> bool:
    return bool(family_named(read_json(folder / "config.json").get("model_type")))


def _refuse_to_quantize(config: ModelConfig, what: str) -> None:
    if config.quantize:
        raise ExpertdError(f"--quantize is for language models of a native family, and not for {what}")


def _is_part_of_language_model(path: Path) -> bool:
    if path.is_file() and path.suffix == ".json":
        return True
    with contextlib.suppress(ExpertdError):
        return path.is_file() and "model_type" in read_json(hub.locate(str(path)) / "config.json")
    return False
