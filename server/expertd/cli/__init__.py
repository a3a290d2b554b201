"""The `expertd` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import gc
import os
import sys
from typing import Annotated

import typer

from expertd.cli import cache, clients, processes
from expertd.cli.binding import as_command
from expertd.cli.convert import convert

app = typer.Typer(
    help="An expert-parallel inference server for Mixture-of-Experts models.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(as_command(processes.serve, takes_file=True))
for command in (clients.chat, clients.status, clients.bench, convert):
    app.command()(as_command(command))
app.add_typer(cache.app)
for part in (processes.router, processes.worker, processes.api, processes.probe):
    app.command(rich_help_panel="One process at a time")(
        as_command(part, takes_file=part is not processes.probe)
    )


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"expertd {version('expertd')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", is_eager=True, callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    # Idle threads of these libraries spin, and starve whichever process has the next turn.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    gc.set_threshold(50_000)  # imports make a million objects, and few of a request's are in a cycle
    try:
        sys.exit(app(prog_name="expertd", standalone_mode=False))
    except typer.Abort:
        sys.exit(1)
    except typer.TyperException as error:
        if message := " ".join(error.format_message().split()):  # none, if it has printed the help
            print(f"error: {message}", file=sys.stderr)
        sys.exit(error.exit_code)
