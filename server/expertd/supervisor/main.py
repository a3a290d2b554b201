"""The supervisor's course: start, wait until ready, watch, stop."""

import contextlib
import logging
import signal
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import httpx

import expertd_client
from expertd.addresses import Address, bind
from expertd.errors import ExpertdError
from expertd.models import hub
from expertd.supervisor.children import Child, flags, stop
from expertd.supervisor.progress import loading
from expertd.topology import HostState

log = logging.getLogger("expertd.serve")
_POLL_SECONDS = 0.25
# A worker is restarted no sooner than this after its last start, so one that cannot run does not spin.
_RESTART_SECONDS = 5.0


@dataclass(frozen=True)
class ServeOptions:
    model: str
    http: Address
    listen: Address
    host: HostState
    common: Mapping[str, object]  # options for every child
    router: Mapping[str, object]
    worker: Mapping[str, object]


def main(options: ServeOptions) -> None:
    signal.signal(
        signal.SIGHUP, _hang_up if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL else signal.SIG_IGN
    )
    with contextlib.ExitStack() as stack:
        # Both ports are taken first, so that a clash shows before any download.
        listener = stack.enter_context(bind(options.http, listen=True))
        reserved = stack.enter_context(bind(options.listen, listen=False))
        http = Address(options.http.host, listener.getsockname()[1])
        listen = Address(options.listen.host, reserved.getsockname()[1])

        def command(name: str, own: Mapping[str, object]) -> list[str]:
            return [name, *flags({**options.common, **own})]

        front = command("api", {"fd": listener.fileno(), "router": listen.dialable()})
        others = [Child("the front end", front, [listener.fileno()])]
        stack.callback(stop, others)
        folder = hub.locate(options.model)
        began = time.monotonic()
        settings = {
            "listen": listen,
            "host_state": options.host,
            "device": options.host.layout.router,
            "workers": len(options.host.layout.workers),
            "model_path": folder,
            **options.router,
        }
        router = Child("the router", [*command("router", settings), "--", options.model])
        stack.callback(stop, [router])  # before the others, so that open streams hear why they end
        workers = [
            Child(
                "a worker",
                command(
                    "worker", {"join": listen.dialable(), "device": device, "seat": seat, **options.worker}
                ),
            )
            for seat, device in enumerate(options.host.layout.workers)
        ]
        essential = [router, *others]
        others += workers

        url = f"http://{http.dialable()}"
        cluster = _wait_until_ready(url, essential + workers)
        print(
            f"expertd is ready at {url} ({options.model}, {_pool(cluster)}, {time.monotonic() - began:.0f} s)"
        )
        sys.stdout.flush()
        _watch(essential, workers)


def _hang_up(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def _wait_until_ready(url: str, children: Sequence[Child]) -> expertd_client.Cluster:
    direct = httpx.HTTPTransport()  # a proxy named in the environment is not for this address
    with expertd_client.Client(url, timeout=1.0, transport=direct) as client, loading() as show:
        while True:
            _require_alive(children)
            cluster = None
            with contextlib.suppress(expertd_client.ExpertdError):
                cluster = client.cluster()
            if cluster and cluster.ready:
                return cluster
            show(cluster)
            time.sleep(_POLL_SECONDS)


def _watch(essential: Sequence[Child], workers: Sequence[Child]) -> NoReturn:
    while True:
        time.sleep(_POLL_SECONDS)
        _require_alive(essential)
        for worker in workers:
            if (ending := worker.ending()) and time.monotonic() > worker.started + _RESTART_SECONDS:
                log.warning("%s; starting another", ending)
                worker.start()


def _require_alive(children: Sequence[Child]) -> None:
    for child in children:
        if ending := child.ending():
            raise ExpertdError(f"{ending}, so the server stops")


def _pool(cluster: expertd_client.Cluster) -> str:
    kinds = Counter((worker.device.partition(":")[0], worker.link) for worker in cluster.workers)
    return ", ".join(f"{n} {device} worker{'s' * (n > 1)} over {link}" for (device, link), n in kinds.items())
