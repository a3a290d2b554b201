"""The commands that run a server, or one of its processes."""

import socket
from pathlib import Path
from typing import TYPE_CHECKING

from expertd.cli import options as o
from expertd.cli.convert import refuse_more
from expertd.hardware.topology import HostState
from expertd.rpc.channels import check_health
from expertd.rpc.server import LIVE
from expertd.runtime import addresses, process
from expertd.runtime.addresses import Address
from expertd.runtime.errors import ExpertdError

if TYPE_CHECKING:
    from expertd.hardware.devices import Device
    from expertd_kernels import Format


def serve(
    model: o.Model,
    more: o.MoreFiles = None,
    revision: o.Revision = None,
    backend: o.ModelBackend = o.BackendChoice.AUTO,
    quantize: o.Quantize = None,
    set: o.Set = None,
    preset: o.Preset = None,
    host: o.Host = "127.0.0.1",
    port: o.Port = 8000,
    api_key: o.ApiKey = None,
    cors_origin: o.CorsOrigin = None,
    max_queue: o.MaxQueue = 1024,
    served_model_name: o.ServedModelName = None,
    chat_template: o.ChatTemplate = None,
    workers: o.Workers = None,
    devices: o.Devices = None,
    kernels: o.Kernels = o.KernelChoice.AUTO,
    link: o.Link = o.LinkChoice.AUTO,
    listen: o.OptionalListen = None,
    max_model_len: o.MaxModelLen = None,
    kv_memory: o.KVMemory = None,
    expert_memory: o.ExpertMemory = None,
    host_memory: o.HostMemory = None,
    idle_offload: o.IdleOffload = 300,
    max_batch_tokens: o.MaxBatchTokens = 512,
    failover_wait: o.FailoverWait = 60,
    threads: o.Threads = None,
    replicas: o.Replicas = None,
    rebalance: o.Rebalance = 60,
    expert_metrics: o.ExpertMetrics = False,
    cluster_token: o.ClusterToken = None,
    cluster_cert: o.ClusterCert = None,
    cluster_key: o.ClusterKey = None,
    cluster_ca: o.ClusterCA = None,
    log_format: o.LogStyle = o.LogFormat.TEXT,
    log_level: o.Logging = o.LogLevel.WARNING,
    dry_run: o.DryRun = False,
    imagine_ram: o.ImagineRam = None,
    imagine_gpus: o.ImagineGpus = None,
) -> None:
    """Serve a model: start a front end, a router and workers on this host."""

    def run() -> None:
        from expertd.layers.settings import SettingOverrides
        from expertd.models import locate
        from expertd.planner.plan import MemoryConfig
        from expertd.supervisor.dry_run import print_plan
        from expertd.supervisor.main import ServeOptions, main
        from expertd.supervisor.survey import survey

        refuse_more(more)
        given = SettingOverrides.parse(set or [], preset)
        if not dry_run and (imagine_ram, imagine_gpus) != (None, None):
            raise ExpertdError("--imagine-ram and --imagine-gpus need --dry-run")
        cards = None if imagine_gpus is None else [int(size) for size in imagine_gpus.split(",") if size]
        state = survey(devices.split(",") if devices else [], workers, kernels, imagine_ram, cards)
        memory = MemoryConfig(kv_memory, max_model_len, expert_memory, host_memory)
        if dry_run:
            folder = locate.locate(model, revision, backend, weights=False)
            print_plan(
                model, folder, backend, state, link, memory, max_batch_tokens, given, _format(quantize)
            )
            return
        worker = {"threads": threads, "kernels": kernels, "idle_offload": idle_offload}
        _read_template(chat_template)  # so that a bad one shows before any download
        front = {
            "failover_wait": failover_wait,
            "expert_metrics": expert_metrics or None,
            "cors_origin": cors_origin,
            "max_queue": max_queue,
            "served_model_name": served_model_name,
            "chat_template": chat_template,
        }
        router = {"failover_wait": failover_wait, "link": link, "max_batch_tokens": max_batch_tokens}
        router |= {
            "set": set,
            "preset": preset,
            "replicas": replicas,
            "rebalance": rebalance,
            **vars(memory),
            **worker,
        }
        tls = {"cluster_cert": cluster_cert, "cluster_key": cluster_key, "cluster_ca": cluster_ca}
        options = ServeOptions(
            model=model,
            revision=revision,
            backend=backend.value,
            quantize=_format(quantize),
            http=Address(host, port),
            listen=Address.parse(listen or "127.0.0.1:0"),
            invite=listen is not None,
            token=cluster_token,
            api_key=api_key,
            host=state,
            common={"log_level": log_level, "log_format": log_format, **tls},
            front=front,
            router=router,
            worker=worker,
        )
        main(options)

    process.run(run, log_level, log_format)


def router(
    model: o.Model,
    listen: o.Listen,
    revision: o.Revision = None,
    backend: o.ModelBackend = o.BackendChoice.AUTO,
    quantize: o.Quantize = None,
    set: o.Set = None,
    preset: o.Preset = None,
    workers: o.AwaitedWorkers = None,
    device: o.Device = None,
    kernels: o.Kernels = o.KernelChoice.AUTO,
    link: o.Link = o.LinkChoice.AUTO,
    model_path: o.ModelPath = None,
    max_model_len: o.MaxModelLen = None,
    kv_memory: o.KVMemory = None,
    expert_memory: o.ExpertMemory = None,
    host_memory: o.HostMemory = None,
    idle_offload: o.IdleOffload = 300,
    max_batch_tokens: o.MaxBatchTokens = 512,
    failover_wait: o.FailoverWait = 60,
    threads: o.Threads = None,
    replicas: o.Replicas = None,
    rebalance: o.Rebalance = 60,
    claim_gpu: o.ClaimGpu = None,
    cluster_token: o.ClusterToken = None,
    cluster_cert: o.ClusterCert = None,
    cluster_key: o.ClusterKey = None,
    cluster_ca: o.ClusterCA = None,
    log_format: o.LogStyle = o.LogFormat.TEXT,
    log_level: o.Logging = o.LogLevel.INFO,
    host_state: o.HostState = None,
) -> None:
    """Run a router alone. It starts to serve once --workers workers have joined."""

    def run() -> None:
        from expertd.layers.settings import SettingOverrides
        from expertd.planner.plan import MemoryConfig
        from expertd.router.main import RouterOptions, main
        from expertd.rpc.auth import ClusterAuth
        from expertd.worker.worker import Worker

        compute = _backend(device, claim_gpu, kernels, threads)
        options = RouterOptions(
            model=model,
            revision=revision,
            model_backend=backend.value,
            quantize=_format(quantize),
            model_path=model_path,
            given=SettingOverrides.parse(set or [], preset),
            listen=Address.parse(listen),
            workers=int(compute.device == "cpu") if workers is None else workers,
            link=link.value,
            memory=MemoryConfig(kv_memory, max_model_len, expert_memory, host_memory),
            idle_offload=idle_offload,
            failover_wait=failover_wait,
            host=HostState.parse(host_state) if host_state else None,
            max_batch_tokens=max_batch_tokens,
            backend=compute,
            replicas=replicas,
            rebalance=rebalance,
            auth=ClusterAuth(cluster_token, cluster_cert, cluster_key, cluster_ca),
        )
        main(options, Worker.start)

    process.run(run, log_level, log_format)


def worker(
    join: o.Join,
    device: o.Device = None,
    kernels: o.Kernels = o.KernelChoice.AUTO,
    model_path: o.ModelPath = None,
    expert_memory: o.ExpertMemory = None,
    host_memory: o.HostMemory = None,
    idle_offload: o.IdleOffload = 300,
    threads: o.Threads = None,
    name: o.Name = None,
    bind: o.Bind = None,
    advertise: o.Advertise = None,
    claim_gpu: o.ClaimGpu = None,
    cluster_token: o.ClusterToken = None,
    cluster_cert: o.ClusterCert = None,
    cluster_key: o.ClusterKey = None,
    cluster_ca: o.ClusterCA = None,
    log_format: o.LogStyle = o.LogFormat.TEXT,
    log_level: o.Logging = o.LogLevel.INFO,
    seat: o.Seat = None,
) -> None:
    """Run a worker alone. It learns the model from the router."""

    def run() -> None:
        from expertd.planner.plan import MemoryConfig
        from expertd.rpc.auth import ClusterAuth
        from expertd.worker.main import WorkerOptions, main

        options = WorkerOptions(
            routers=o.addresses(join),
            name=name,
            bind=Address.parse(bind) if bind else None,
            advertise=Address.parse(advertise) if advertise else None,
            auth=ClusterAuth(cluster_token, cluster_cert, cluster_key, cluster_ca),
            model_path=model_path,
            backend=_backend(device, claim_gpu, kernels, threads, seat or 0),
            seat=seat,
            memory=MemoryConfig(expert_memory=expert_memory, host_memory=host_memory),
            idle_offload=idle_offload,
        )
        main(options)

    process.run(run, log_level, log_format)


def api(
    router: o.Router,
    host: o.Host = "127.0.0.1",
    port: o.Port = 8000,
    api_key: o.ApiKey = None,
    cors_origin: o.CorsOrigin = None,
    max_queue: o.MaxQueue = 1024,
    served_model_name: o.ServedModelName = None,
    chat_template: o.ChatTemplate = None,
    failover_wait: o.FailoverWait = 60,
    expert_metrics: o.ExpertMetrics = False,
    cluster_token: o.ClusterToken = None,
    cluster_cert: o.ClusterCert = None,
    cluster_key: o.ClusterKey = None,
    cluster_ca: o.ClusterCA = None,
    log_format: o.LogStyle = o.LogFormat.TEXT,
    log_level: o.Logging = o.LogLevel.INFO,
    fd: o.Fd = None,
) -> None:
    """Run a front end alone. It needs no copy of the model."""

    def run() -> None:
        listener = (
            addresses.bind(Address(host, port), listen=True) if fd is None else socket.socket(fileno=fd)
        )
        from expertd.api.http.app import HttpOptions
        from expertd.api.main import ApiOptions, main
        from expertd.api.router_client import Overrides
        from expertd.rpc.auth import ClusterAuth

        auth = ClusterAuth(cluster_token, cluster_cert, cluster_key, cluster_ca)
        overrides = Overrides(list(dict.fromkeys(served_model_name or [])), _read_template(chat_template))
        http = HttpOptions(expert_metrics, api_key, cors_origin or [], max_queue)
        main(listener, ApiOptions(o.addresses(router), auth, failover_wait, overrides, http))

    process.run(run, log_level, log_format)


def probe(
    address: o.Probed,
    live: o.Live = False,
    cluster_cert: o.ClusterCert = None,
    cluster_ca: o.ClusterCA = None,
) -> None:
    """Exit with 0 if the router or worker at this address is ready. For health checks."""

    def run() -> None:
        from expertd.rpc.auth import ClusterAuth

        check_health(
            Address.parse(address),
            ClusterAuth(cert=cluster_cert, ca=cluster_ca),
            LIVE if live else "",
        )

    process.run(run, o.LogLevel.WARNING)


def _format(choice: o.QuantizeChoice | None) -> "Format | None":
    from expertd_kernels import Format

    return Format(choice) if choice else None


def _read_template(path: Path | None) -> str | None:
    if path is None:
        return None
    from expertd.api.generation.chat_template import read_template

    return read_template(path)


def _backend(
    device: str | None, claims: Path | None, kernels: str, threads: int | None, seat: int = 0
) -> "Device":
    from expertd.hardware.claims import claim_device
    from expertd.hardware.devices import Device, arrange_here
    from expertd.hardware.gpus import usable_gpus

    if device and claims:
        raise ExpertdError("give --device or --claim-gpu, not both")
    if claims:
        device = claim_device(claims, usable_gpus())
    return Device(arrange_here([device] if device else [], None, kernels).router, kernels, threads, seat)
