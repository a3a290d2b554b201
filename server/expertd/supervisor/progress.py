"""Shows how far a server has come in starting."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from expertd_client import Cluster

_LINE_SECONDS = 5.0


@contextlib.contextmanager
def loading() -> Iterator[Callable[[Cluster | None], None]]:
    """A bar on a terminal, and a line now and then elsewhere. None means that the router is not up yet."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    last_stage, last_line = "", 0.0
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)

        def show(cluster: Cluster | None) -> None:
            nonlocal last_stage, last_line
            workers = cluster.workers if cluster else []
            loaded, total = (
                sum(w.resident_experts for w in workers),
                sum(min(w.experts, w.capacity or w.experts) for w in workers),
            )
            stage = "Loading experts" if total else "Starting workers" if cluster else "Loading dense weights"
            text = f"{stage}: {loaded} of {total}" if total else stage
            bar.update(task, description=text, completed=loaded, total=total or None)
            if not console.is_terminal and (
                stage != last_stage or time.monotonic() > last_line + _LINE_SECONDS
            ):
                console.print(text, highlight=False)
                last_stage, last_line = stage, time.monotonic()

        yield show
