"""`expertd serve`: starts the processes, waits until they are ready, watches them, and stops them."""

import contextlib
import secrets
import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import httpx

import expertd_client
from expertd.api.generation.chat_template import read_template
from expertd.config.commands import ApiConfig, RouterConfig, ServeConfig, WorkerConfig
from expertd.config.groups import AuthConfig
from expertd.config.option import command_line, derive
from expertd.hardware.host import usable_cores
from expertd.hardware.topology import DeviceLayout, HostState, has_local_worker, worker_name
from expertd.layers.folder import is_converted, read_manifest
from expertd.layers.settings import SettingOverrides
from expertd.models.locate import locate
from expertd.planner.plan import cores_for_each
from expertd.runtime.addresses import Address, bind, outward_host
from expertd.runtime.process import DRAIN_SECONDS, Terminated
from expertd.supervisor.children import Child, stop
from expertd.supervisor.progress import loading
from expertd.supervisor.survey import survey
from expertd.supervisor.watch import POLL_SECONDS, require_alive, watch


def main(config: ServeConfig) -> None:
    signal.signal(
        signal.SIGHUP, _hang_up if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL else signal.SIG_IGN
    )
    host = survey(config)
    # Settings and the template are checked, and both ports taken, before any download.
    SettingOverrides.parse(config.set, config.preset)
    if config.chat_template:
        read_template(config.chat_template)
    with contextlib.ExitStack() as stack:
        http, listen = Address(config.host, config.port), config.listen or Address("127.0.0.1", 0)
        listener = stack.enter_context(bind(http, listen=True))
        reserved = stack.enter_context(bind(listen, listen=False))
        http = Address(http.host, listener.getsockname()[1])
        listen = Address(listen.host, reserved.getsockname()[1])
        token = config.cluster_token or (None if listen.is_loopback() else secrets.token_hex(16))
        shared, fd = replace(config, cluster_token=token), listener.fileno()

        front = Child(
            "the front end", "api", derive(ApiConfig, shared, router=[listen.dialable()], fd=fd), [fd]
        )
        workers: list[Child] = []
        stack.callback(stop, workers)
        stack.callback(stop, [front])
        path = locate(config)
        began = time.monotonic()
        router = Child("the router", "router", _router_config(shared, host, listen, path))
        stack.callback(stop, [router])  # before the workers, whose loss it would report
        for worker in _worker_configs(shared, host.layout, listen):
            workers.append(Child("a worker", "worker", worker))

        url = f"http://{http.dialable()}"
        direct = httpx.HTTPTransport()  # a proxy named in the environment is not for this address
        client = stack.enter_context(
            expertd_client.Client(url, api_key=config.api_key, timeout=4.0, retries=0, transport=direct)
        )
        cluster = _wait_until_ready(client, [front, router, *workers])
        seconds = time.monotonic() - began
        served = f"{config.model}, {cluster.arithmetic}, {_describe_workers(cluster)}"
        print(f"expertd is ready at {url} ({served}, {seconds:.0f} s)")
        if is_converted(path):
            for entry in read_manifest(path):
                print(f"  {url}/v2/models/{entry.name} ({entry.kind})")
        if config.listen:
            print(f"Add a worker with: {_join_command(listen, token, config)}")
        sys.stdout.flush()
        stack.callback(stop, [front], signal.SIGINT)  # first, so that open streams hear why they end
        try:
            watch(client, front, router, workers)
        except Terminated:
            listener.close()  # so that the port closes when the front end stops taking requests
            front.send(signal.SIGTERM)
            front.reap(time.monotonic() + DRAIN_SECONDS + 2)
        finally:
            listener.close()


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


def _router_config(config: ServeConfig, host: HostState, listen: Address, path: Path) -> RouterConfig:
    device, workers = host.layout
    return derive(
        RouterConfig,
        config,
        listen=listen,
        host_state=str(host),
        device=device,
        workers=len(workers),
        model_path=path,
        threads=_threads(config, host.layout, device),
        offload_batch_tokens=config.largest_batch_tokens,  # To the router, every option looks given.
    )


def _worker_configs(config: ServeConfig, layout: DeviceLayout, listen: Address) -> Iterator[WorkerConfig]:
    first = int(has_local_worker(layout.router, len(layout.workers)))
    for index, device in enumerate(layout.workers):
        yield derive(
            WorkerConfig,
            config,
            join=[listen.dialable()],
            device=device,
            index=index,
            name=worker_name(first + index),
            threads=_threads(config, layout, device),
        )


def _threads(config: ServeConfig, layout: DeviceLayout, device: str) -> int | None:
    if config.threads or device == "cpu":
        return config.threads
    return cores_for_each(sum(one != "cpu" for one in (layout.router, *layout.workers)), usable_cores())


def _join_command(listen: Address, token: str | None, config: ServeConfig) -> str:
    """A token that the user chose is not shown, since this may go to a log."""
    address = Address(outward_host(listen), listen.port)
    tls, _ = command_line(derive(AuthConfig, config))
    shown = "$EXPERTD_CLUSTER_TOKEN" if config.cluster_token else token
    secret = f"EXPERTD_CLUSTER_TOKEN={shown} " if token else ""
    return secret + shlex.join(["expertd", "worker", "--join", str(address), *tls])


def _describe_workers(cluster: expertd_client.Cluster) -> str:
    kinds = Counter((worker.device.partition(":")[0], worker.link) for worker in cluster.workers)
    return ", ".join(
        f"{n} {device} worker{'s' if n > 1 else ''} over {link}" for (device, link), n in kinds.items()
    )
