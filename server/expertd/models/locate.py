"""Tells what MODEL is: a language model, converted layers, or a library's checkpoint."""

import contextlib
from pathlib import Path

from expertd.layers.conversion import cached
from expertd.layers.folder import MANIFEST, is_converted
from expertd.layers.reading.ranks import Files, matching
from expertd.models.source import require_servable
from expertd.runtime.errors import ExpertdError
from expertd.weights import hub
from expertd.weights.checkpoint import read_json
from expertd_kernels import Format


def locate(
    model: str,
    revision: str | None = None,
    backend: str = "auto",
    quantize: Format | None = None,
    *,
    weights: bool = True,
) -> Path:
    """The folder to serve."""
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
    if any(sign in model for sign in "*?[") or path.suffix in (
        ".pt",
        ".pth",
        ".ckpt",
        ".npz",
        ".safetensors",
    ):
        raise ExpertdError(f"no file matches {model}")
    return hub.locate(
        model, revision, weights=weights, check=lambda folder: require_servable(folder, backend, quantize)
    )


def _is_part_of_language_model(path: Path) -> bool:
    if path.is_file() and path.suffix == ".json":
        return True
    with contextlib.suppress(ExpertdError):
        return path.is_file() and "model_type" in read_json(hub.locate(str(path)) / "config.json")
    return False
