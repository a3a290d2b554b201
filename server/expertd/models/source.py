"""Chooses what runs a language model: our decoder, or transformers' code."""

from pathlib import Path

from expertd.models.families import FAMILIES
from expertd.models.spec import read_spec
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import read_json
from expertd_kernels import Format


def is_native(folder: Path, backend: str) -> bool:
    """`backend` is auto, native or transformers."""
    if backend == "auto":
        return str(read_json(folder / "config.json").get("model_type")) in FAMILIES
    return backend == "native"


def require_servable(folder: Path, backend: str, quantize: Format | None = None) -> None:
    """Needs no weights."""
    if is_native(folder, backend):
        read_spec(folder, quantize)
    else:
        from expertd.models.hf.meta_model import MetaModel

        refuse_to_quantize(quantize, "one that runs through transformers")
        MetaModel(folder)


def refuse_to_quantize(quantize: Format | None, what: str) -> None:
    if quantize:
        raise ExpertdError(f"--quantize is for language models of a native family, and not for {what}")
