"""`expertd serve`: starts the processes, waits until they are ready, watches them, and stops them."""

import contextlib
import logging
import secrets
import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, TypeVar

import httpx

import expertd_client
from expertd.api.generation.chat_template import read_template
from expertd.config.commands import ApiConfig, RouterConfig, ServeConfig, WorkerConfig
from expertd.config.groups import AuthConfig
from expertd.config.option import command_line, derive
from expertd.hardware.cpu_affinity import Affinity
from expertd.hardware.host import cpu_topology, usable_cores
from expertd.hardware.topology import DeviceLayout, HostState, router_name, worker_name
from expertd.layers.folder import is_converted, read_manifest
from expertd.layers.settings import SettingOverrides
from expertd.models.locate import locate
from expertd.planner.plan import cores_for_each
from expertd.runtime.addresses import Address, bind, outward_host
from expertd.runtime.errors import ExpertdError
from expertd.runtime.process import DRAIN_SECONDS, Terminated
from expertd.supervisor.children import Child, stop
from expertd.supervisor.cores import CoreLayout
from expertd.supervisor.progress import loading
from expertd.supervisor.survey import survey
from expertd.supervisor.watch import POLL_SECONDS, require_alive, watch

log = logging.getLogger("expertd.serve")
_LAST_PORT = 65535
_Config = TypeVar("_Config", RouterConfig, WorkerConfig)


def main(config: ServeConfig) -> None:
    signal.signal(
        signal.SIGHUP, _hang_up if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL else signal.SIG_IGN
    )
    host = survey(config)
    cores = CoreLayout.of(cpu_topology(), host.layout, config.threads)
    for line in cores.describe():
        log.info("%s", line)
    # Settings and the template are checked, and all ports taken, before any download.
    SettingOverrides.parse(config.set, config.preset)
    if config.chat_template:
        read_template(config.chat_template)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(bind(Address(config.host, config.port), listen=True))
        http = Address(config.host, listener.getsockname()[1])
        addresses = [_reserve(stack, address) for address in _router_addresses(config)]
        dialable = [address.dialable() for address in addresses]
        token = config.cluster_token or (None if addresses[0].is_loopback() else secrets.token_hex(16))
        shared, fd = replace(config, cluster_token=token), listener.fileno()

        front = Child("the front end", "api", derive(ApiConfig, shared, router=dialable, fd=fd), [fd])
        routers: list[Child] = []
        workers: list[Child] = []
        stack.callback(stop, workers)
        stack.callback(stop, [front])
        path = locate(config)
        began = time.monotonic()
        stack.callback(stop, routers)  # before the workers, whose loss they would report
        for router, own in zip(_router_configs(shared, host, addresses, path), cores.routers, strict=True):
            name = router_name(router.index, config.routers) if config.routers > 1 else "the router"
            routers.append(Child(name, "router", _on_cores(router, own), cpus=cores.confinement(own)))
        for worker, own in zip(_worker_configs(shared, host.layout, dialable), cores.workers, strict=True):
            workers.append(Child("a worker", "worker", _on_cores(worker, own), cpus=cores.confinement(own)))

        url = f"http://{http.dialable()}"
        direct = httpx.HTTPTransport()  # a proxy named in the environment is not for this address
        client = stack.enter_context(
            expertd_client.Client(url, api_key=config.api_key, timeout=4.0, retries=0, transport=direct)
        )
        cluster = _wait_until_ready(client, [front, *routers, *workers], len(routers))
        seconds = time.monotonic() - began
        served = f"{config.model}, {cluster.arithmetic}, {_describe_processes(cluster)}"
        print(f"expertd is ready at {url} ({served}, {seconds:.0f} s)")
        if is_converted(path):
            for entry in read_manifest(path):
                print(f"  {url}/v2/models/{entry.name} ({entry.kind})")
        if config.listen:
            print(f"Add a worker with: {_join_command(addresses, token, config)}")
        sys.stdout.flush()
        stack.callback(stop, [front], signal.SIGINT)  # first, so that open streams hear why they end
        try:
            watch(client, front, routers, workers)
        except Terminated:
            listener.close()  # so that the port closes when the front end stops taking requests
            front.send(signal.SIGTERM)
            front.reap(time.monotonic() + DRAIN_SECONDS + 2)
        finally:
            listener.close()


def _hang_up(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def _router_addresses(config: ServeConfig) -> list[Address]:
    """Consecutive ports from that of --listen. Port 0 gives each router a free one."""
    host, first = config.listen or Address("127.0.0.1", 0)
    ports = [first + index if first else 0 for index in range(config.routers)]
    if ports[-1] > _LAST_PORT:
        raise ExpertdError(
            f"{config.routers} routers need ports {first} to {ports[-1]}; lower --listen's port"
        )
    # A link could take the port of a router that is being replaced.
    if (links := config.link_ports) and any(links.first <= port <= links.last for port in ports):
        raise ExpertdError(f"--link-ports {links} includes a router's own port; move it or --listen")
    return [Address(host, port) for port in ports]


def _reserve(stack: contextlib.ExitStack, address: Address) -> Address:
    reserved = stack.enter_context(bind(address, listen=False))
    return Address(address.host, reserved.getsockname()[1])


def _wait_until_ready(
    client: expertd_client.Client, children: Sequence[Child], routers: int
) -> expertd_client.Cluster:
    with loading() as show:
        while True:
            require_alive(children)
            cluster = None
            with contextlib.suppress(expertd_client.ExpertdError):
                cluster = client.cluster()
            if cluster and sum(router.ready for router in cluster.routers) == routers:
                return cluster
            show(cluster)
            time.sleep(POLL_SECONDS)


def _router_configs(
    config: ServeConfig, host: HostState, addresses: Sequence[Address], path: Path
) -> Iterator[RouterConfig]:
    for index, (device, address) in enumerate(zip(host.layout.routers, addresses, strict=True)):
        yield derive(
            RouterConfig,
            config,
            listen=address,
            host_state=str(host),
            device=device,
            index=index,
            workers=len(host.layout.workers),
            model_path=path,
            threads=_threads(config, host.layout, device),
            offload_batch_tokens=config.largest_batch_tokens,  # To the router, every option looks given.
        )


def _worker_configs(
    config: ServeConfig, layout: DeviceLayout, routers: Sequence[Address]
) -> Iterator[WorkerConfig]:
    for index, device in enumerate(layout.workers):
        yield derive(
            WorkerConfig,
            config,
            join=routers,
            device=device,
            index=index,
            name=worker_name(layout.local_workers + index),
            threads=_threads(config, layout, device),
        )


def _threads(config: ServeConfig, layout: DeviceLayout, device: str) -> int | None:
    if config.threads or device == "cpu":
        return config.threads
    return cores_for_each(sum(one != "cpu" for one in layout.devices), usable_cores())


def _on_cores(config: _Config, affinity: Affinity | None) -> _Config:
    return replace(config, threads=affinity.threads, core_offset=affinity.core_offset) if affinity else config


def _join_command(routers: Sequence[Address], token: str | None, config: ServeConfig) -> str:
    """A token that the user chose is not shown, since this may go to a log."""
    joins = [word for one in routers for word in ("--join", str(Address(outward_host(one), one.port)))]
    tls, _ = command_line(derive(AuthConfig, config))
    shown = "$EXPERTD_CLUSTER_TOKEN" if config.cluster_token else token
    secret = f"EXPERTD_CLUSTER_TOKEN={shown} " if token else ""
    return secret + shlex.join(["expertd", "worker", *joins, *tls])


def _describe_processes(cluster: expertd_client.Cluster) -> str:
    routers = [f"{len(cluster.routers)} routers"] if len(cluster.routers) > 1 else []
    kinds = Counter((worker.device.partition(":")[0], worker.link) for worker in cluster.workers)
    workers = [
        f"{n} {device} worker{'s' if n > 1 else ''} over {link}" for (device, link), n in kinds.items()
    ]
    return ", ".join(routers + workers)
