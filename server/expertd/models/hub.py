"""Turns MODEL into a folder, downloading from the Hugging Face hub only what is needed."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from expertd.errors import ExpertdError
from expertd.models.checkpoint import INDEX, SINGLE_FILE, weight_files
from expertd.models.families import family_of

TOKENIZER_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)


def locate(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.is_file():
        if path.name in (SINGLE_FILE, INDEX, "config.json") or path.name in weight_files(path.parent):
            return path.parent.resolve()
        raise ExpertdError(
            f"{model} is not part of a safetensors checkpoint; give a hub id or a model's folder"
        )
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise ExpertdError(f"{model} does not exist")
    if not weights:
        return _download(model, revision, ["config.json"], progress=False)
    folder = _download(model, revision, [*TOKENIZER_FILES, "generation_config.json", INDEX], progress=False)
    family_of(folder)
    if missing := missing_weights(folder):
        print(f"Downloading {model}", file=sys.stderr)
        _download(model, revision_of(folder), missing, progress=True)
    return folder


def missing_weights(folder: Path) -> list[str]:
    return [name for name in weight_files(folder) if not (folder / name).exists()]


def revision_of(folder: Path) -> str:
    """The commit of a folder in the hub's cache, and nothing for any other folder."""
    return folder.name if folder.parent.name == "snapshots" else ""


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    files = {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).is_file()}
    if not files.keys() & {"tokenizer.json", "tokenizer.model", "vocab.json"}:
        raise ExpertdError(f"{folder} has no tokenizer; save one there with `tokenizer.save_pretrained`")
    return files


def _download(model: str, revision: str | None, files: list[str], *, progress: bool) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with contextlib.nullcontext() if progress else disable_progress_bars():
            # On a thread, because an interrupted `snapshot_download` waits for its files to finish.
            download = ThreadPoolExecutor(1).submit(
                snapshot_download, model, revision=revision, allow_patterns=files
            )
            return Path(download.result())
    except errors.GatedRepoError as error:
        raise ExpertdError(f"{model} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ExpertdError(
            f"{model} is neither a folder nor a model on the hub; a private one needs HF_TOKEN"
        ) from error
    except Exception as error:  # the hub's client lets its transports' errors through
        raise ExpertdError(
            f"{model} is not a folder, and cannot be downloaded: {' '.join(str(error).split())}"
        ) from error
