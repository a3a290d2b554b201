"""`expertd convert`"""

from pathlib import Path
from typing import Annotated

import typer

from expertd.cli import options as o
from expertd.runtime import process
from expertd.runtime.errors import ExpertdError


def convert(
    source: Annotated[str, typer.Argument(help="A checkpoint file, or a quoted pattern of rank files.")],
    output: Annotated[Path, typer.Argument(help="The folder to make.")],
    more: o.MoreFiles = None,
    set: o.Set = None,
    preset: o.Preset = None,
) -> None:
    """Write a checkpoint's MoE layers and their settings as a folder that `serve` opens as it is."""

    def run() -> None:
        from expertd.layers import conversion
        from expertd.layers.reading.ranks import Files, matching
        from expertd.layers.settings import SettingOverrides

        refuse_more(more)
        given = SettingOverrides.parse(set or [], preset)
        if not (paths := matching(source)):
            raise ExpertdError(f"no file matches {source}")
        for entry in conversion.convert(Files.of(paths), output, given):
            print(f"{entry.name} ({entry.kind})")
        print(f"Written to {output}")

    process.run(run, o.LogLevel.WARNING)


def refuse_more(more: list[str] | None) -> None:
    if more:
        raise ExpertdError(f"{more[0]} is one argument too many; put a pattern of rank files in quotes")
