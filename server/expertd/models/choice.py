"""Chooses what runs a language model: our decoder, or transformers' code."""

from pathlib import Path

from expertd.models.checkpoint import read_json
from expertd.models.families import FAMILIES, family_of


def is_native(folder: Path, backend: str) -> bool:
    """`backend` is auto, native or transformers."""
    if backend == "auto":
        return str(read_json(folder / "config.json").get("model_type")) in FAMILIES
    return backend == "native"


def require_servable(folder: Path, backend: str) -> None:
    """Needs only config.json."""
    if is_native(folder, backend):
        family_of(folder)
    else:
        from expertd.models.borrowed.skeleton import Skeleton

        Skeleton(folder)
