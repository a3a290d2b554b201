"""The supervisor's course: start, wait until ready, watch, stop."""

import contextlib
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
from expertd.process import DRAIN_SECONDS, Terminated
from expertd.supervisor.children import Child, flags, stop
from expertd.supervisor.progress import loading
from expertd.topology import HostState

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class ServeOptions:
    model: str
    http: Address
    listen: Address
    host: HostState
    common: Mapping[str, object]  # options for every child
    front: Mapping[str, object]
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

        settings = {"fd": listener.fileno(), "router": listen.dialable(), **options.front}
        front = Child("the front end", command("api", settings), [listener.fileno()])
        listener.close()  # so that the port closes when the front end stops taking requests
        workers: list[Child] = []
        stack.callback(stop, workers)
        stack.callback(stop, [front])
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
        stack.callback(stop, [router])  # before the workers, whose loss it would report
        workers += [
            Child(
                "a worker",
                command(
                    "worker", {"join": listen.dialable(), "device": device, "seat": seat, **options.worker}
                ),
            )
            for seat, device in enumerate(options.host.layout.workers)
        ]

        url = f"http://{http.dialable()}"
        cluster = _wait_until_ready(url, [front, router, *workers])
        print(
            f"expertd is ready at {url} ({options.model}, {_pool(cluster)}, {time.monotonic() - began:.0f} s)"
        )
        sys.stdout.flush()
        stack.callback(stop, [front], signal.SIGINT)  # first, so that open streams hear why they end
        try:
            _watch(front, [router, *workers])
        except Terminated:
            front.send(signal.SIGTERM)
            front.reap(time.monotonic() + DRAIN_SECONDS + 2)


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


def _watch(front: Child, replaceable: Sequence[Child]) -> NoReturn:
    """The front end holds the clients' connections, so nothing could take its place."""
    while True:
        time.sleep(_POLL_SECONDS)
        _require_alive([front])
        for child in replaceable:
            child.revive()


def _require_alive(children: Sequence[Child]) -> None:
    for child in children:
        if ending := child.ending():
            raise ExpertdError(f"{ending}, so the server stops")


def _pool(cluster: expertd_client.Cluster) -> str:
    kinds = Counter((worker.device.partition(":")[0], worker.link) for worker in cluster.workers)
    return ", ".join(f"{n} {device} worker{'s' * (n > 1)} over {link}" for (device, link), n in kinds.items())
