"""The commands that run a server, or one of its processes."""

import socket
from typing import TYPE_CHECKING

from expertd import process
from expertd.addresses import Address, bind
from expertd.cli import options as o
from expertd.errors import ExpertdError
from expertd.topology import HostState

if TYPE_CHECKING:
    from expertd.backends import Backend


def serve(
    model: o.Model,
    host: o.Host = "127.0.0.1",
    port: o.Port = 8000,
    workers: o.Workers = None,
    devices: o.Devices = None,
    kernels: o.Kernels = o.KernelChoice.AUTO,
    link: o.Link = o.LinkChoice.AUTO,
    listen: o.Listen = "127.0.0.1:0",
    max_model_len: o.MaxModelLen = None,
    kv_memory: o.KVMemory = None,
    expert_memory: o.ExpertMemory = None,
    host_memory: o.HostMemory = None,
    idle_offload: o.IdleOffload = 300,
    max_batch_tokens: o.MaxBatchTokens = 512,
    failover_wait: o.FailoverWait = 60,
    threads: o.Threads = None,
    log_level: o.Logging = o.LogLevel.WARNING,
    dry_run: o.DryRun = False,
    imagine_ram: o.ImagineRam = None,
    imagine_gpus: o.ImagineGpus = None,
) -> None:
    """Serve a model: start a front end, a router and workers on this host."""

    def run() -> None:
        from expertd.memory import Wishes
        from expertd.supervisor.dry_run import print_plan
        from expertd.supervisor.main import ServeOptions, main
        from expertd.supervisor.survey import survey

        if not dry_run and (imagine_ram, imagine_gpus) != (None, None):
            raise ExpertdError("--imagine-ram and --imagine-gpus need --dry-run")
        cards = None if imagine_gpus is None else [int(size) for size in imagine_gpus.split(",") if size]
        state = survey(devices.split(",") if devices else [], workers, kernels, imagine_ram, cards)
        wishes = Wishes(kv_memory, max_model_len, expert_memory, host_memory)
        if dry_run:
            print_plan(model, state, link, wishes, max_batch_tokens)
            return
        worker = {"threads": threads, "kernels": kernels, "idle_offload": idle_offload}
        front = {"failover_wait": failover_wait}
        router = {**front, "link": link, "max_batch_tokens": max_batch_tokens, **vars(wishes), **worker}
        common = {"log_level": log_level}
        main(
            ServeOptions(
                model, Address(host, port), Address.parse(listen), state, common, front, router, worker
            )
        )

    process.run(run, log_level)


def router(
    model: o.Model,
    listen: o.Listen,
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
    log_level: o.Logging = o.LogLevel.INFO,
    host_state: o.HostState = None,
) -> None:
    """Run a router alone. It starts to serve once --workers workers have joined."""

    def run() -> None:
        from expertd.memory import Wishes
        from expertd.router.main import RouterOptions, main
        from expertd.worker.worker import Worker

        backend = _backend(device, kernels, threads)
        options = RouterOptions(
            model=model,
            model_path=model_path,
            listen=Address.parse(listen),
            workers=int(backend.device == "cpu") if workers is None else workers,
            link=link.value,
            wishes=Wishes(kv_memory, max_model_len, expert_memory, host_memory),
            idle_offload=idle_offload,
            failover_wait=failover_wait,
            host=HostState.parse(host_state) if host_state else None,
            max_batch_tokens=max_batch_tokens,
            backend=backend,
        )
        main(options, Worker.start)

    process.run(run, log_level)


def worker(
    join: o.Join,
    device: o.Device = None,
    kernels: o.Kernels = o.KernelChoice.AUTO,
    model_path: o.ModelPath = None,
    expert_memory: o.ExpertMemory = None,
    host_memory: o.HostMemory = None,
    idle_offload: o.IdleOffload = 300,
    threads: o.Threads = None,
    log_level: o.Logging = o.LogLevel.INFO,
    seat: o.Seat = None,
) -> None:
    """Run a worker alone. It learns the model from the router."""

    def run() -> None:
        from expertd.memory import Wishes
        from expertd.worker.main import WorkerOptions, main

        backend = _backend(device, kernels, threads, seat or 0)
        wishes = Wishes(expert_memory=expert_memory, host_memory=host_memory)
        main(WorkerOptions(Address.parse(join), model_path, backend, seat, wishes, idle_offload))

    process.run(run, log_level)


def api(
    router: o.Router,
    host: o.Host = "127.0.0.1",
    port: o.Port = 8000,
    log_level: o.Logging = o.LogLevel.INFO,
    failover_wait: o.FailoverWait = 60,
    fd: o.Fd = None,
) -> None:
    """Run a front end alone. It needs no copy of the model."""

    def run() -> None:
        listener = bind(Address(host, port), listen=True) if fd is None else socket.socket(fileno=fd)
        from expertd.api.main import main

        main(listener, Address.parse(router), failover_wait)

    process.run(run, log_level)


def _backend(device: str | None, kernels: str, threads: int | None, seat: int = 0) -> "Backend":
    from expertd.backends import Backend, arrange_here

    return Backend(arrange_here([device] if device else [], None, kernels).router, kernels, threads, seat)
