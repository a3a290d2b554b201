"""Finds a language model's folder, downloading from the Hugging Face hub only what is needed."""

import contextlib
import glob
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import INDEX, SINGLE_FILE, read_json, weight_files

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
    "generation_config.json",
)
_CONFIGS = "config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json"
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json"}
_KIMI_RANKS = "tiktoken.model"


class Snapshot(NamedTuple):
    """One commit of a repository."""

    repository: str
    folder: Path  # in the hub's cache, where it may not exist yet
    files: list[str]
    listed: bool  # if the hub could not be asked, `files` has only those in the cache


class Origin(NamedTuple):
    """Where a file in the hub's cache is from."""

    repository: str
    commit: str
    name: str


def locate(
    model: str,
    revision: str | None = None,
    *,
    weights: bool = True,
    check: Callable[[Path], object] = lambda folder: None,
) -> Path:
    """`check` sees the folder before any weights are downloaded into it, and may refuse them."""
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
    small = [*TOKENIZER_FILES, _KIMI_RANKS, *_CONFIGS, INDEX] if weights else [*_CONFIGS]
    folder = download(model, revision, small, progress=False)
    if not (folder / "config.json").exists():
        raise _lacking(model, "config.json")
    if weights and (missing := missing_weights(folder)):
        check(folder)
        if not any((folder / name).exists() for name in _VOCABULARIES) and not _has_kimi_ranks(folder):
            raise _lacking(model, "tokenizer.json")
        if _offline():
            raise _not_cached(model, revision)
        print(f"Downloading {model}", file=sys.stderr)
        download(model, revision_of(folder), missing, progress=True)
        if missing := missing_weights(folder):
            raise _lacking(model, missing[0])
    return folder


def snapshot_of(repository: str, revision: str | None) -> Snapshot:
    """Downloads nothing."""
    from huggingface_hub import model_info, resolve_revision

    with explained(repository, revision):
        commit = resolve_revision(repository, revision=revision, local_files_only=_offline()).resolved
    folder = snapshot_folder(repository, commit)
    try:
        with explained(repository, revision):
            # `list_repo_files` would keep trying an unreachable hub for 23 s.
            files = model_info(repository, revision=commit).siblings or []
        return Snapshot(repository, folder, [file.rfilename for file in files], listed=True)
    except ExpertdError:
        if not folder.is_dir():
            raise
    cached = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    return Snapshot(repository, folder, cached, listed=False)


def snapshot_folder(repository: str, commit: str) -> Path:
    """Where this host's cache has that commit, or would have it."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / f"models--{repository.replace('/', '--')}" / "snapshots" / commit


def origin_of(path: Path) -> Origin | None:
    """Reads only the path, which may be another host's."""
    for folder in (path, *path.parents):
        kind, _, repository = folder.parent.parent.name.partition("--")
        if folder.parent.name == "snapshots" and kind == "models":
            return Origin(repository.replace("--", "/"), folder.name, str(path.relative_to(folder)))
    return None


def missing_weights(folder: Path) -> list[str]:
    return [name for name in weight_files(folder) if not (folder / name).exists()]


def revision_of(path: Path) -> str:
    """The commit of a folder or a file in the hub's cache, and nothing for any other."""
    if path.parent.name == "snapshots":
        return path.name
    return origin.commit if (origin := origin_of(path)) else ""


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    files = {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).is_file()}
    if files.keys() & _VOCABULARIES:
        return files
    if _has_kimi_ranks(folder):
        from expertd.weights.kimi_tokenizer import converted_tokenizer  # it imports gguf

        return converted_tokenizer(folder / _KIMI_RANKS, files)
    raise ExpertdError(
        f"{folder} has no tokenizer, or one that needs its own code; save a tokenizer.json there"
    )


def _has_kimi_ranks(folder: Path) -> bool:
    """The file does not say how text is split, so only a family that is known can use it."""
    return (folder / _KIMI_RANKS).is_file() and str(
        read_json(folder / "config.json").get("model_type")
    ).startswith("kimi")


def _offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()


def _not_cached(model: str, revision: str | None) -> ExpertdError:
    name = f"{model} at {revision}" if revision else model
    return ExpertdError(f"{name} is not wholly in the hub's cache; unset HF_HUB_OFFLINE to download it")


def unreachable(model: str, cache_holds: str) -> ExpertdError:
    remedy = "unset HF_HUB_OFFLINE to download it" if _offline() else "the hub cannot be reached"
    return ExpertdError(f"{model} is not wholly in the hub's cache ({cache_holds}); {remedy}")


def _lacking(model: str, name: str) -> ExpertdError:
    return ExpertdError(f"{model} has no {name}; give a model in safetensors or GGUF files")


def download(model: str, revision: str | None, files: list[str], *, progress: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with explained(model, revision), contextlib.nullcontext() if progress else disable_progress_bars():
        # On a thread, because an interrupted `snapshot_download` waits for its files to finish.
        started = ThreadPoolExecutor(1).submit(
            snapshot_download, model, revision=revision, allow_patterns=list(map(glob.escape, files))
        )
        return Path(started.result())


@contextlib.contextmanager
def explained(model: str, revision: str | None) -> Iterator[None]:
    """Turns the errors of the hub's client into one line."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ExpertdError(f"{model} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise ExpertdError(f"{model} has no revision {revision}; give a branch, a tag or a commit") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ExpertdError(
            f"{model} is neither a folder nor a model on the hub; a private one needs HF_TOKEN"
        ) from error
    except Exception as error:  # the hub's client lets its transports' errors through
        if _offline():
            raise _not_cached(model, revision) from error
        raise ExpertdError(
            f"{model} is not a folder, and cannot be downloaded: {' '.join(str(error).split())}"
        ) from error
