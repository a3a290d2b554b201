"""Fetches one GGUF model from a repository on the hub, or only its headers."""

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from expertd.runtime.errors import ExpertdError
from expertd.weights import hub
from expertd.weights.gguf.file_names import choose, models_among, part_names, parts_of

_RANGE_BYTES = 2 << 20  # a header has up to 15 MiB, most of it the vocabulary
_TIMEOUT_SECONDS = 30


def locate_in(snapshot: hub.Snapshot, wanted: str, *, weights: bool, check: Callable[[Path], object]) -> Path:
    """`check` sees the path before its files are downloaded, and may refuse them."""
    repository, folder, files, listed = snapshot
    try:
        name = choose(repository, files, wanted)
    except ExpertdError as error:
        if listed:
            raise
        cached = ", ".join(models_among(files)) or "no GGUF model"
        raise hub.unreachable(
            f"{repository}:{wanted}" if wanted else repository, f"it has {cached}"
        ) from error
    if absent := [part for part in part_names(name) if part not in files]:
        if not listed:
            raise hub.unreachable(repository, f"it lacks {absent[0]}")
        raise ExpertdError(f"{repository} lacks {absent[0]}, which is a part of the model")
    if weights and is_incomplete(folder / name):
        check(folder / name)
        return fetch(folder / name)
    return folder / name


def is_incomplete(path: Path) -> bool:
    """Whether it is a model of the hub's, with parts that are yet to download."""
    return hub.origin_of(path) is not None and not all(part.exists() for part in parts_of(path))


def fetch(path: Path) -> Path:
    """Downloads the model that has this path in the hub's cache, on this host or on another."""
    origin = hub.origin_of(path)
    assert origin
    print(f"Downloading {origin.repository}/{origin.name}", file=sys.stderr)
    return (
        hub.download(origin.repository, origin.commit, part_names(origin.name), progress=True) / origin.name
    )


def open_on_hub(path: Path) -> BinaryIO:
    """Opens the file that would have this path in the hub's cache."""
    origin = hub.origin_of(path)
    assert origin
    return io.BufferedReader(_HubFile(origin), _RANGE_BYTES)


class _HubFile(io.RawIOBase):
    def __init__(self, origin: hub.Origin) -> None:
        self._origin, self._position = origin, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        (repository, commit, name), start = self._origin, self._position
        url, end = hf_hub_url(repository, name, revision=commit), start + len(buffer)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        content = bytearray()
        with (
            hub.explained(repository, commit),
            get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as response,
        ):
            if response.status_code == 416:  # past the end
                return 0
            hf_raise_for_status(response)
            skipped = 0 if response.status_code == 206 else start  # a mirror may ignore the range
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) >= skipped + len(buffer):
                    break
        wanted = content[skipped : skipped + len(buffer)]
        buffer[: len(wanted)] = wanted
        self._position += len(wanted)
        return len(wanted)
