"""`expertd cache`"""

import json
from typing import Annotated

import typer

from expertd.runtime import process
from expertd.runtime.sizes import format_size
from expertd.weights import derived, inventory

app = typer.Typer(
    name="cache",
    help="List or remove the copies made of models: quantised or fetched experts, and converted layers.",
    no_args_is_help=True,
)


@app.command("list")
def list_copies(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with each copy's folder.")] = False,
) -> None:
    """Show each copy's state, size and source."""

    def main() -> None:
        copies = inventory.copies()
        if as_json:
            print(json.dumps([copy._asdict() for copy in copies], indent=2, default=str))
            return
        for copy in copies:
            print(_line(copy))
        print(f"{_total(copies)} in {derived.root()}")

    process.run(main, "warning")


@app.command()
def prune(
    everything: Annotated[bool, typer.Option("--all", help="Remove every copy that is not in use.")] = False,
) -> None:
    """Remove the copies that are stale or left over. Models and the hub's cache are never touched."""

    def main() -> None:
        removed = []
        for copy in inventory.prune(current=everything):
            print(_line(copy))
            removed.append(copy)
        print(f"Removed {_total(removed)}; kept {_total(inventory.copies())}")

    process.run(main, "warning")


def _line(copy: inventory.DerivedCopy) -> str:
    source = copy.source or f"(no record of a source) {copy.path}"
    shown = source if source.isprintable() else repr(source)
    return f"{copy.state:<9}  {format_size(copy.size):>10}  {copy.kind:<12}  {shown}"


def _total(copies: list[inventory.DerivedCopy]) -> str:
    size = format_size(sum(copy.size for copy in copies))
    return f"{len(copies)} {'copy' if len(copies) == 1 else 'copies'} ({size})"
