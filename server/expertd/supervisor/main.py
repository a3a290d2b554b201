"""The supervisor's course: start, wait until ready, watch, stop."""

import contextlib
import secrets
import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import httpx

import expertd_client
from expertd.hardware.topology import HostState, has_local_worker, worker_name
from expertd.layers.folder import is_converted, read_manifest
from expertd.models import locate
from expertd.runtime.addresses import Address, bind, outward_host
from expertd.runtime.process import DRAIN_SECONDS, Terminated
from expertd.supervisor.children import Child, flags, stop
from expertd.supervisor.progress import loading
from expertd.supervisor.watch import POLL_SECONDS, require_alive, watch
from expertd_kernels import Format


@dataclass(frozen=True)
class ServeOptions:
    model: str
    revision: str | None
    backend: str
    quantize: Format | None
    http: Address
    listen: Address
    invite: bool  # whether to say how a worker joins
    token: str | None
    api_key: str | None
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
        token = options.token or (None if listen.is_loopback() else secrets.token_hex(16))
        layout, cluster_secret = options.host.layout, {"CLUSTER_TOKEN": token}

        def command(name: str, own: Mapping[str, object]) -> list[str]:
            return [name, *flags({**options.common, **own})]

        settings = {"fd": listener.fileno(), "router": listen.dialable(), **options.front}
        both_secrets = {**cluster_secret, "API_KEY": options.api_key}
        front = Child("the front end", command("api", settings), both_secrets, [listener.fileno()])
        listener.close()  # so that the port closes when the front end stops taking requests
        workers: list[Child] = []
        stack.callback(stop, workers)
        stack.callback(stop, [front])
        folder = locate.locate(options.model, options.revision, options.backend, options.quantize)
        began = time.monotonic()
        settings = {
            "listen": listen,
            "host_state": options.host,
            "device": layout.router,
            "workers": len(layout.workers),
            "model_path": folder,
            "backend": options.backend,
            "quantize": options.quantize,
            **options.router,
        }
        router = Child("the router", [*command("router", settings), "--", options.model], cluster_secret)
        stack.callback(stop, [router])  # before the workers, whose loss it would report
        first = has_local_worker(layout.router, len(layout.workers))
        for seat, device in enumerate(layout.workers):
            settings = {
                "join": listen.dialable(),
                "device": device,
                "seat": seat,
                "name": worker_name(first + seat),
            }
            workers.append(
                Child("a worker", command("worker", {**settings, **options.worker}), cluster_secret)
            )

        url = f"http://{http.dialable()}"
        direct = httpx.HTTPTransport()  # a proxy named in the environment is not for this address
        client = stack.enter_context(
            expertd_client.Client(url, api_key=options.api_key, timeout=4.0, retries=0, transport=direct)
        )
        cluster = _wait_until_ready(client, [front, router, *workers])
        seconds = time.monotonic() - began
        print(f"expertd is ready at {url} ({options.model}, {_describe_workers(cluster)}, {seconds:.0f} s)")
        if is_converted(folder):
            for entry in read_manifest(folder):
                print(f"  {url}/v2/models/{entry.name} ({entry.kind})")
        if options.invite:
            print(f"Add a worker with: {_join_command(listen, token, options)}")
        sys.stdout.flush()
        stack.callback(stop, [front], signal.SIGINT)  # first, so that open streams hear why they end
        try:
            watch(client, front, router, workers)
        except Terminated:
            front.send(signal.SIGTERM)
            front.reap(time.monotonic() + DRAIN_SECONDS + 2)


def _hang_up(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def _wait_until_ready(client: expertd_client.Client, children: Sequence[Child]) -> expertd_client.Cluster:
    with loading() as show:
        while True:
            require_alive(children)
            cluster = None
            with contextlib.suppress(expertd_client.ExpertdError):
                cluster = client.cluster()
            if cluster and cluster.ready:
                return cluster
            show(cluster)
            time.sleep(POLL_SECONDS)


def _join_command(listen: Address, token: str | None, options: ServeOptions) -> str:
    """A token that the user chose is not shown, since this may go to a log."""
    address = Address(outward_host(listen), listen.port)
    tls = {name: value for name, value in options.common.items() if name.startswith("cluster_")}
    secret = f"EXPERTD_CLUSTER_TOKEN={'$EXPERTD_CLUSTER_TOKEN' if options.token else token} " if token else ""
    return secret + shlex.join(["expertd", "worker", "--join", str(address), *flags(tls)])


def _describe_workers(cluster: expertd_client.Cluster) -> str:
    kinds = Counter((worker.device.partition(":")[0], worker.link) for worker in cluster.workers)
    return ", ".join(f"{n} {device} worker{'s' * (n > 1)} over {link}" for (device, link), n in kinds.items())
