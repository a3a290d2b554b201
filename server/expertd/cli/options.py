"""Each option, declared once. Every one is also EXPERTD_<OPTION> in the environment."""

import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from expertd.addresses import Address
from expertd.sizes import parse_size
from expertd.topology import parse_device


class LinkChoice(StrEnum):
    AUTO = "auto"
    SHM = "shm"
    GLOO = "gloo"
    NCCL = "nccl"


class KernelChoice(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    TRITON = "triton"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def _option(name: str, help: str, parse: Callable[[str], Any] | None = None, **settings: Any) -> Any:
    def parser(value: Any) -> Any:
        assert parse
        try:
            return parse(value) if isinstance(value, str) else value
        except ValueError as error:
            raise typer.BadParameter(str(error)) from error

    variable = "EXPERTD_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=help, envvar=variable, parser=parser if parse else None, **settings)


def _port(text: str) -> int:
    if text.startswith("tcp://"):
        raise ValueError(
            f"{text!r} comes from a Kubernetes Service named expertd; set enableServiceLinks: false"
        )
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text):
        raise ValueError(f"{text!r} is not a number of seconds")
    return float(text)


def _address(name: str, help: str) -> Any:
    return _option(name, help, lambda text: str(Address.parse(text)), metavar="HOST:PORT")


def _size(name: str, help: str) -> Any:
    return _option(name, help, parse_size, metavar="SIZE")


Model = Annotated[
    str, typer.Argument(help="A hub id, a folder, or a checkpoint file.", envvar="EXPERTD_MODEL")
]
ModelPath = Annotated[
    Path | None, _option("model-path", "The model's folder on this host.", exists=True, file_okay=False)
]
Host = Annotated[str, _option("host", "The address to serve HTTP on.")]
Port = Annotated[
    int, _option("port", "The port to serve HTTP on; 0 picks a free one.", _port, metavar="PORT")
]
Listen = Annotated[str, _address("listen", "Where the router takes front ends and workers.")]
Join = Annotated[str, _address("join", "The router to work for.")]
Router = Annotated[str, _address("router", "The router to serve.")]
Workers = Annotated[
    int | None,
    _option(
        "workers",
        "Worker processes. Default: one for each GPU but the router's, or two on a CPU host.",
        min=0,
    ),
]
AwaitedWorkers = Annotated[
    int | None,
    _option("workers", "Workers that must join before it serves. Default: 0 on a GPU, else 1.", min=0),
]
Link = Annotated[
    LinkChoice,
    _option("link", "How rows reach workers; auto is nccl between GPUs, shm on one host, else gloo."),
]
Devices = Annotated[
    str | None,
    _option(
        "devices",
        "The router's device, then each worker's, as in 1,0,cpu. Default: every GPU, the fastest first.",
        lambda text: ",".join(map(parse_device, text.split(","))),
        metavar="LIST",
    ),
]
Device = Annotated[
    str | None, _option("device", "cpu or cuda:N. Default: the fastest GPU.", parse_device, metavar="DEVICE")
]
Kernels = Annotated[
    KernelChoice, _option("kernels", "auto follows the device. On a CPU, triton is interpreted, and slow.")
]
MaxModelLen = Annotated[
    int | None,
    _option(
        "max-model-len",
        "The most tokens in a prompt and its answer. Default: what the KV cache holds.",
        min=1,
    ),
]
KVMemory = Annotated[
    int | None,
    _size("kv-memory", "Memory for the KV cache. Default: what the experts leave; on a CPU, up to 4GiB."),
]
ExpertMemory = Annotated[
    int | None,
    _size("expert-memory", "The most fast memory for each worker's experts. Default: what is free."),
]
HostMemory = Annotated[
    int | None,
    _size(
        "host-memory",
        "The most pinned RAM for GPU workers' offloaded experts. Default: half of what is free.",
    ),
]
IdleOffload = Annotated[
    float,
    _option(
        "idle-offload",
        "Offload an expert that is unused for this long; 0 never does.",
        _seconds,
        metavar="SECONDS",
    ),
]
FailoverWait = Annotated[
    float,
    _option(
        "failover-wait",
        "How long a request waits when no worker or no router is left.",
        _seconds,
        metavar="SECONDS",
    ),
]
DryRun = Annotated[bool, _option("dry-run", "Read only the config, and print what each process would hold.")]
ImagineRam = Annotated[int | None, _size("imagine-ram", "For --dry-run: the host's free memory.")]
ImagineGpus = Annotated[
    str | None,
    _option(
        "imagine-gpus",
        "For --dry-run: each GPU's memory, as in 24GiB,24GiB, or none.",
        lambda text: ",".join(str(parse_size(size)) for size in text.split(",") if size != "none"),
        metavar="SIZES",
    ),
]
MaxBatchTokens = Annotated[
    int,
    _option("max-batch-tokens", "The most tokens in a step; longer prompts go in chunks.", min=1, max=8192),
]
Threads = Annotated[
    int | None,
    _option(
        "threads", "Compute threads in each process. Default: one for each usable core.", min=1, max=1024
    ),
]
Logging = Annotated[LogLevel, _option("log-level", "The least severe message to log.")]

# What the supervisor tells its children.
Fd = Annotated[int | None, typer.Option("--fd", hidden=True)]
Seat = Annotated[int | None, typer.Option("--seat", hidden=True)]
HostState = Annotated[str | None, typer.Option("--host-state", hidden=True)]
