"""The `expertd` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import os

import typer

from expertd.cli import processes

app = typer.Typer(
    help="An expert-parallel inference server for Mixture-of-Experts models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (processes.serve, processes.router, processes.worker, processes.api):
    app.command()(command)


def main() -> None:
    # Idle threads of these libraries spin, and starve whichever process has the next turn.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    app(prog_name="expertd")
