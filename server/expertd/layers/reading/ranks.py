"""Finds the files of a checkpoint, and puts those of its ranks in order."""

import glob
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from expertd.runtime.errors import ExpertdError

_RANK = re.compile(r"rank[-_.]?(\d+)|(?<!\d)(\d+)[-_]of[-_]\d+", re.IGNORECASE)
_WORLD = re.compile(r"\d[-_]of[-_](\d+)")
_SWIN_PART = re.compile(r"\.(rank\d+|master)$")


class Files(NamedTuple):
    parts: list[Path]  # ranks or shards, or one whole file
    master: Path | None  # Swin-MoE's file of everything but the experts

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "Files":
        parts = [path for path in paths if path.suffix != ".master"] or list(paths)
        masters = {
            Path(_SWIN_PART.sub(".master", str(path))) for path in paths if _SWIN_PART.search(path.name)
        }
        return cls(
            parts, next((path for path in sorted(masters) if path.is_file() and path not in parts), None)
        )

    @property
    def all(self) -> list[Path]:
        return [*self.parts, *filter(None, [self.master])]


def matching(pattern: str) -> list[Path]:
    """A file; Swin-MoE's `NAME.pth`, or any part of it, for all its parts; or those that a glob matches."""
    path = Path(pattern).expanduser()
    stem = _SWIN_PART.sub("", str(path))
    parts = [name for name in glob.glob(f"{glob.escape(stem)}.*") if _SWIN_PART.fullmatch(name, len(stem))]  # noqa: PTH207
    if path.is_file() and str(path) not in parts:
        return [path]
    return sorted(Path(name) for name in parts or glob.glob(str(path)) if Path(name).is_file())  # noqa: PTH207


def in_order(ranked: Sequence[Path], *, self_evident: bool) -> list[Path]:
    """Files do not record their rank, so their names must tell. A lone file may show that it is whole."""
    if len(ranked) == 1 and (self_evident or not _RANK.search(ranked[0].name)):
        return list(ranked)
    numbers = _rank_numbers(ranked)
    if doubled := [number for number, count in Counter(numbers).items() if count > 1]:
        names = " and ".join(
            str(path) for path, number in zip(ranked, numbers, strict=True) if number == doubled[0]
        )
        raise ExpertdError(f"rank {doubled[0]} is there twice: {names}")
    worlds = {int(match[1]) for path in ranked if (match := _WORLD.search(path.name))}
    if len(worlds) > 1:
        raise ExpertdError(f"the files are from runs of {' and '.join(map(str, sorted(worlds)))} ranks")
    world = worlds.pop() if worlds else max(numbers) + 1 + _has_next(ranked[numbers.index(max(numbers))])
    if (first := min(set(range(len(numbers) + 1)) - set(numbers))) < world:
        raise ExpertdError(
            f"rank {first} of {world} is missing; give a quoted pattern that matches every rank's file"
        )
    if max(numbers) >= world:
        raise ExpertdError(f"there is a rank {max(numbers)}, but the names say that there are {world}")
    return [path for _, path in sorted(zip(numbers, ranked, strict=True))]


def _has_next(last: Path) -> bool:
    """Whether a file of one more rank lies beside it."""

    def following(match: re.Match[str]) -> str:
        return match[1] + str(int(match[2]) + 1).zfill(len(match[2]))

    name = re.sub(r"(rank[-_.]?)(\d+)", following, last.name, flags=re.IGNORECASE)
    return name != last.name and last.with_name(name).exists()


def _rank_numbers(paths: Sequence[Path]) -> list[int]:
    """The number after `rank` or before `-of-`, or else the only one in which the names differ."""
    labelled = [_RANK.findall(path.name) for path in paths]
    if all(labelled):
        return [int("".join(found[-1])) for found in labelled]
    numbers = [list(map(int, re.findall(r"\d+", str(path)))) for path in paths]
    if len(set(map(len, numbers))) == 1:
        differing = [list(column) for column in zip(*numbers, strict=True) if len(set(column)) > 1]
        if len(differing) == 1:
            return differing[0]
    listed = ", ".join(path.name for path in paths[:4])
    raise ExpertdError(f"cannot tell the ranks of {listed} from their names; match only one run's rank files")
