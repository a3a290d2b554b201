"""A GGUF file or split set as a checkpoint. Its path is that of its first part."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint, Shard, TensorEntry
from expertd.weights.gguf.file_names import choose, has_gguf_suffix, models_among, parts_of
from expertd.weights.gguf.header import MAGIC, GgufHeader, read_header


def is_gguf(path: Path) -> bool:
    """Some programs, Ollama among them, store these files under names without a suffix."""
    if path.is_dir():
        return False
    with contextlib.suppress(OSError):
        if path.is_file() and not has_gguf_suffix(path.name):
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return has_gguf_suffix(path.name)


def first_part(path: Path) -> Path:
    """The file itself is not resolved: in the hub's cache only the link has the name."""
    if path.is_symlink() and len(parts_of(path)) == 1 and len(parts_of(path.readlink())) > 1:
        path = path.parent / path.readlink()
    return parts_of(path.parent.resolve() / path.name)[0]


def ggufs_in(folder: Path) -> list[str]:
    """A large quant often has a folder of its own."""
    return models_among(
        str(path.relative_to(folder)) for depth in ("*", "*/*") for path in folder.glob(depth)
    )


def choose_in(folder: Path, wanted: str) -> Path:
    return first_part(folder / choose(str(folder), ggufs_in(folder), wanted))


def open_checkpoint(path: Path) -> Checkpoint:
    return GgufCheckpoint(path) if is_gguf(path) else Checkpoint(path)


def read_headers(
    path: Path, open_absent: Callable[[Path], BinaryIO] | None = None, *, vocabulary: bool = False
) -> GgufHeader:
    """The first part's metadata, and every part's tensors."""
    parts, headers = parts_of(path), []
    for file, part in enumerate(parts):
        if part.exists():
            header = _read_whole_file(part, file, vocabulary)
        elif open_absent:
            with open_absent(part) as stream:
                header = read_header(stream, part.name, file, vocabulary=vocabulary)
        elif len(parts) > 1:
            raise ExpertdError(f"{part} is missing: it is part {file + 1} of {len(parts)} of the model")
        else:
            raise ExpertdError(f"{part} does not exist")
        number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (number, count) != (file, len(parts)):
            raise ExpertdError(
                f"{part} is part {number + 1} of {count}, so its name must end in "
                f"-{number + 1:05}-of-{count:05}.gguf"
            )
        headers.append(header)
    tensors: dict[str, TensorEntry] = {
        name: one for header in headers for name, one in header.tensors.items()
    }
    if len(tensors) != headers[0].metadata.get("split.tensors.count", len(tensors)):
        raise ExpertdError(f"the parts beside {path} are not all from one split set; download them again")
    return GgufHeader(headers[0].metadata, tensors)


def _read_whole_file(path: Path, file: int, vocabulary: bool) -> GgufHeader:
    try:
        with path.open("rb") as stream:
            header, size = read_header(stream, str(path), file, vocabulary=vocabulary), path.stat().st_size
    except OSError as error:
        raise ExpertdError(f"cannot read {path}: {error.strerror}") from error
    if (end := max((one.offset + one.nbytes for one in header.tensors.values()), default=0)) > size:
        raise ExpertdError(f"{path} is truncated, at {size:,} of {end:,} bytes; download it again")
    return header


class GgufCheckpoint(Checkpoint):
    def _open(self, disposable: bool) -> tuple[list[Shard], dict[str, TensorEntry]]:
        tensors = read_headers(self.path).tensors
        return [Shard(part, disposable) for part in parts_of(self.path)], tensors
