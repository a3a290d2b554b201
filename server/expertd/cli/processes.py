"""The commands that run a server, or one of its processes."""

import socket
from typing import TYPE_CHECKING

from expertd import process
from expertd.addresses import Address, bind
from expertd.cli import options as o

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
    max_batch_tokens: o.MaxBatchTokens = 512,
    threads: o.Threads = None,
    log_level: o.Logging = o.LogLevel.WARNING,
) -> None:
    """Serve a model: start a front end, a router and workers on this host."""

    def run() -> None:
        from expertd.backends import arrange_here
        from expertd.supervisor.main import ServeOptions, main

        layout = arrange_here(devices.split(",") if devices else [], workers, kernels)
        worker = {"threads": threads, "kernels": kernels}
        router = {
            "link": link,
            "max_model_len": max_model_len,
            "kv_memory": kv_memory,
            "max_batch_tokens": max_batch_tokens,
            **worker,
        }
        common = {"log_level": log_level}
        main(ServeOptions(model, Address(host, port), Address.parse(listen), layout, common, router, worker))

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
    max_batch_tokens: o.MaxBatchTokens = 512,
    threads: o.Threads = None,
    log_level: o.Logging = o.LogLevel.INFO,
) -> None:
    """Run a router alone. It serves while at least --workers workers have joined."""

    def run() -> None:
        from expertd.router.main import RouterOptions, main
        from expertd.worker.worker import Worker

        backend = _backend(device, kernels, threads)
        options = RouterOptions(
            model=model,
            model_path=model_path,
            listen=Address.parse(listen),
            workers=int(backend.device == "cpu") if workers is None else workers,
            link=link.value,
            max_model_len=max_model_len,
            kv_memory=kv_memory,
            max_batch_tokens=max_batch_tokens,
            backend=backend,
        )
        main(options, Worker)

    process.run(run, log_level)


def worker(
    join: o.Join,
    device: o.Device = None,
    kernels: o.Kernels = o.KernelChoice.AUTO,
    model_path: o.ModelPath = None,
    threads: o.Threads = None,
    log_level: o.Logging = o.LogLevel.INFO,
    seat: o.Seat = 0,
) -> None:
    """Run a worker alone. It learns the model from the router."""

    def run() -> None:
        from expertd.worker.main import WorkerOptions, main

        main(WorkerOptions(Address.parse(join), model_path, _backend(device, kernels, threads, seat)))

    process.run(run, log_level)


def api(
    router: o.Router,
    host: o.Host = "127.0.0.1",
    port: o.Port = 8000,
    log_level: o.Logging = o.LogLevel.INFO,
    fd: o.Fd = None,
) -> None:
    """Run a front end alone. It needs no copy of the model."""

    def run() -> None:
        listener = bind(Address(host, port), listen=True) if fd is None else socket.socket(fileno=fd)
        from expertd.api.main import main

        main(listener, Address.parse(router))

    process.run(run, log_level)


def _backend(device: str | None, kernels: str, threads: int | None, seat: int = 0) -> "Backend":
    from expertd.backends import Backend, arrange_here

    return Backend(arrange_here([device] if device else [], None, kernels).router, kernels, threads, seat)
