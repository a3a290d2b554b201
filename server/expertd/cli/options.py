"""Each option, declared once. Every one is also EXPERTD_<OPTION> in the environment."""

import re
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from expertd.hardware.topology import parse_device
from expertd.runtime.addresses import Address
from expertd.runtime.sizes import parse_size


class LinkChoice(StrEnum):
    AUTO = "auto"
    SHM = "shm"
    GLOO = "gloo"
    NCCL = "nccl"


class KernelChoice(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    TRITON = "triton"


class BackendChoice(StrEnum):
    AUTO = "auto"
    NATIVE = "native"
    TRANSFORMERS = "transformers"


class QuantizeChoice(StrEnum):
    INT8 = "int8"
    INT4 = "int4"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def _parser(parse: Callable[[str], Any]) -> Callable[[Any], Any]:
    def parser(value: Any) -> Any:
        try:
            return parse(value) if isinstance(value, str) else value
        except ValueError as error:
            raise typer.BadParameter(str(error)) from error

    return parser


def _option(name: str, help: str, parse: Callable[[str], Any] | None = None, **settings: Any) -> Any:
    variable = "EXPERTD_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=help, envvar=variable, parser=parse and _parser(parse), **settings)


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


def _part(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text):
        raise ValueError(f"{text!r} is not a number such as 0.25")
    return float(text)


def _token(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,1024}", text.strip()):
        raise ValueError("it must be ASCII letters, digits and punctuation")
    return text.strip()


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.:-]{1,128}", text):
        raise ValueError(f"{text!r} must be letters, digits and _.:-")
    return text


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+/?", text):
        raise ValueError(f"{text!r} is not an origin such as https://example.com, or *")
    return text.removesuffix("/")


def _advertised(text: str) -> str:
    bare = text.endswith("]") or text.count(":") > 1 > text.count("[") or ":" not in text
    address = Address.parse(f"{text}:0" if bare else text)
    if address.is_wildcard:
        raise ValueError(f"no router can connect to {address.host}; --bind takes such an address")
    return str(address)


def addresses(given: Sequence[str]) -> list[Address]:
    return list(dict.fromkeys(Address.parse(part) for text in given for part in text.split(",") if part))


def _addresses(name: str, help: str) -> Any:
    def check(text: str) -> str:
        return ",".join(map(str, addresses([text]) or [Address.parse(text)]))

    return _option(name, f"{help} Repeat it, or use commas, for several.", check, metavar="HOST:PORT")


def _file(name: str, help: str) -> Any:
    return _option(name, help, exists=True, dir_okay=False, readable=True, resolve_path=True)


def _address(name: str, help: str) -> Any:
    return _option(name, help, lambda text: str(Address.parse(text)), metavar="HOST:PORT")


def _size(name: str, help: str) -> Any:
    return _option(name, help, parse_size, metavar="SIZE")


Model = Annotated[
    str,
    typer.Argument(
        help="A hub id, a folder, a checkpoint file, or a quoted pattern of rank files.",
        envvar="EXPERTD_MODEL",
    ),
]
MoreFiles = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]
Set = Annotated[
    list[str] | None,
    _option(
        "set",
        "What a layer's weights cannot tell, for all layers or for some. Repeat it.",
        metavar="[LAYER:]NAME=VALUE",
    ),
]
Preset = Annotated[
    str | None, _option("preset", "A project's settings for its layers: swin-moe.", metavar="NAME")
]
Revision = Annotated[
    str | None, _option("revision", "A hub model's branch, tag or commit. Default: main.", metavar="NAME")
]
ModelBackend = Annotated[
    BackendChoice, _option("backend", "What runs a language model; auto is native if its family is.")
]
Quantize = Annotated[
    QuantizeChoice | None,
    _option("quantize", "int8: all large weights. int4: the experts, and the rest in int8."),
]
ModelPath = Annotated[
    Path | None, _option("model-path", "The model's folder on this host.", exists=True, file_okay=False)
]
Host = Annotated[str, _option("host", "The address to serve HTTP on.")]
Port = Annotated[
    int, _option("port", "The port to serve HTTP on; 0 picks a free one.", _port, metavar="PORT")
]
_LISTEN = _address("listen", "Where the router takes front ends and workers.")
Listen = Annotated[str, _LISTEN]
OptionalListen = Annotated[str | None, _LISTEN]
Join = Annotated[list[str], _addresses("join", "The router to work for.")]
Router = Annotated[list[str], _addresses("router", "The router to serve.")]
Bind = Annotated[
    str | None, _address("bind", "Where the worker listens. Default: a free port, on the way to the router.")
]
Advertise = Annotated[
    str | None,
    _option(
        "advertise", "The address at which routers reach this worker.", _advertised, metavar="HOST[:PORT]"
    ),
]
Name = Annotated[
    str | None,
    _option("name", "The worker's id. Default: its host's name and a suffix.", _name, metavar="NAME"),
]
ClusterToken = Annotated[
    str | None,
    _option(
        "cluster-token",
        "The secret that a cluster's processes share. Needed off loopback.",
        _token,
        metavar="TOKEN",
    ),
]
ClusterCert = Annotated[
    Path | None, _file("cluster-cert", "A certificate for the name expertd. Turns on TLS for gRPC.")
]
ClusterKey = Annotated[Path | None, _file("cluster-key", "That certificate's key.")]
ClusterCA = Annotated[
    Path | None, _file("cluster-ca", "The authority to trust. Default: --cluster-cert itself.")
]
ClaimGpu = Annotated[
    Path | None,
    _option(
        "claim-gpu",
        "Take a GPU that no other process has claimed in this folder.",
        exists=True,
        file_okay=False,
    ),
]
Replicas = Annotated[
    float | None,
    _option(
        "replicas",
        "The most replicas of hot experts, as a part of all. Default: 0.25; 0 if all workers share a CPU.",
        _part,
        metavar="PART",
    ),
]
Rebalance = Annotated[
    float,
    _option(
        "rebalance", "How often placement follows load and speeds; 0 never does.", _seconds, metavar="SECONDS"
    ),
]
Probed = Annotated[
    str, typer.Argument(parser=_parser(lambda text: str(Address.parse(text))), metavar="HOST:PORT")
]
Live = Annotated[bool, _option("live", "Ask only whether it answers.")]
ApiKey = Annotated[
    str | None,
    _option("api-key", "The key that HTTP clients must send. Default: none.", _token, metavar="KEY"),
]
CorsOrigin = Annotated[
    list[str] | None,
    _option(
        "cors-origin",
        "A web origin whose pages may call the server, or *. Repeat it.",
        _origin,
        metavar="ORIGIN",
    ),
]
MaxQueue = Annotated[
    int, _option("max-queue", "The most open requests at a front end; a further one gets 429.", min=1)
]
ServedModelName = Annotated[
    list[str] | None,
    _option(
        "served-model-name",
        "The model's name over HTTP. Repeat it for aliases. Default: MODEL.",
        metavar="NAME",
    ),
]
ChatTemplate = Annotated[
    Path | None, _file("chat-template", "A Jinja file to use in place of the model's own.")
]
ExpertMetrics = Annotated[bool, _option("expert-metrics", "Give each expert its own series in /metrics.")]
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
LogStyle = Annotated[LogFormat, _option("log-format", "json writes one object a line.")]

Url = Annotated[str | None, _option("url", "The server. Default: http://127.0.0.1:8000.", metavar="URL")]
ClientKey = Annotated[
    str | None, _option("api-key", "The server's key, if it has one.", _token, metavar="KEY")
]
System = Annotated[str | None, _option("system", "A system message.", metavar="TEXT")]
Temperature = Annotated[float | None, _option("temperature", "Default: the model's own.", min=0, max=2)]
MaxTokens = Annotated[int | None, _option("max-tokens", "The most tokens in an answer.", min=1)]
Watch = Annotated[bool, _option("watch", "Look again every second.")]
Json = Annotated[bool, _option("json", "Write one JSON object a line.")]
Concurrency = Annotated[int, _option("concurrency", "Requests that are open at once.", min=1, max=4096)]
Requests = Annotated[
    int | None,
    _option("requests", "Requests in all. Default: --concurrency, and at least 4.", min=1, max=10**6),
]
PromptWords = Annotated[int, _option("prompt-words", "Pad each prompt to this many words.", min=0, max=10**6)]

# What the supervisor tells its children.
Fd = Annotated[int | None, typer.Option("--fd", hidden=True)]
Seat = Annotated[int | None, typer.Option("--seat", hidden=True)]
HostState = Annotated[str | None, typer.Option("--host-state", hidden=True)]
