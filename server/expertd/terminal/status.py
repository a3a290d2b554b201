"""`expertd status`: shows a server's routers and workers."""

import json
import time
from typing import NoReturn

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

import expertd_client
from expertd.runtime.sizes import format_size
from expertd.terminal.tables import table
from expertd_client import Client, Cluster, Router, Worker

_WATCH_SECONDS = 1.0
_ROUTERS = ["Router", "Device", "State", "Running", "Waiting", "KV used", "Failovers"]
_WORKERS = ["Worker", "Device", "Link", "State", "Resident", "Memory", "Hits", "Rows"]


def show(client: Client, *, as_json: bool) -> bool:
    """Prints the status, and returns whether the server is ready."""
    cluster = client.cluster()
    _print(cluster, as_json)
    return cluster.ready


def watch(client: Client, *, as_json: bool) -> NoReturn:
    """Polls for ever, across server restarts. Off a terminal, it prints each poll in turn."""
    console = Console()
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            try:
                cluster = client.cluster()
            except (expertd_client.TransportError, expertd_client.ServerError) as error:
                cluster = Cluster(ready=False, detail=str(error), routers=[], workers=[])
            if console.is_terminal and not as_json:
                live.update(_view(cluster), refresh=True)
            else:
                _print(cluster, as_json)
            time.sleep(_WATCH_SECONDS)


def _print(cluster: Cluster, as_json: bool) -> None:
    if as_json:
        print(json.dumps(cluster.model_dump()), flush=True)
    else:
        Console().print(_view(cluster))


def _view(cluster: Cluster) -> Group:
    parts: list[RenderableType] = [_state("ready" if cluster.ready else f"not ready: {cluster.detail}")]
    if cluster.arithmetic:
        parts.append(Text(cluster.arithmetic))
    if cluster.routers:
        parts += ["", table(_ROUTERS, map(_router, cluster.routers))]
    if cluster.workers:
        parts += ["", table(_WORKERS, map(_worker, cluster.workers))]
    return Group(*parts)


def _router(one: Router) -> list[object]:
    state = _state("draining" if one.draining else "ready" if one.ready else "waiting")
    used = _percent(one.kv_blocks_used, one.kv_blocks)
    return [one.address, one.device, state, one.running, one.waiting, used, one.worker_failovers]


def _worker(one: Worker) -> list[object]:
    resident = f"{one.resident_experts}/{one.experts}"
    hits = _percent(one.hits, one.hits + one.misses)
    memory = format_size(one.resident_bytes)
    return [one.id, one.device, one.link, _state(one.state), resident, memory, hits, f"{one.rows:,}"]


def _state(state: str) -> Text:
    return Text(state, "green" if state == "ready" else "yellow")


def _percent(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"
