"""The options that several commands share. A process's config inherits the groups that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from expertd.config.option import Option, internal
from expertd.config.values import (
    AutoChoice,
    BackendChoice,
    KernelChoice,
    LinkChoice,
    LogFormat,
    LogLevel,
    PortRange,
    QuantizeChoice,
    parse_device,
    parse_fraction,
    parse_host,
    parse_origin,
    parse_port,
    parse_port_range,
    parse_seconds,
    parse_secret,
)
from expertd.runtime.sizes import parse_size

_FILE = {"exists": True, "dir_okay": False, "readable": True, "resolve_path": True}
_FOLDER = {"exists": True, "file_okay": False}


def size_option(help: str) -> Option:
    return Option(help, parse_size, "SIZE")


def _seconds(help: str) -> Option:
    return Option(help, parse_seconds, "SECONDS")


class _NotGiven(int):
    """A default that can be told from the same number on a command line."""


_DEFAULT_BATCH_TOKENS = _NotGiven(512)


def _batch_tokens(help: str) -> Option:
    """Typer passes a default on as it is only to an option with a parser, and then checks no limit."""
    most = 8192

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not 1 <= int(text) <= most:
            raise ValueError(f"{text!r} is not a number from 1 to {most}")
        return int(text)

    return Option(help, parse, "TOKENS", {"min": 1, "max": most})


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    set: Annotated[
        Sequence[str],
        Option(
            "What a layer's weights cannot tell, for all layers or for some. Repeat it.",
            metavar="[LAYER:]NAME=VALUE",
            repeated=True,
        ),
    ] = ()
    preset: Annotated[
        str | None, Option("A project's settings for its layers: swin-moe.", metavar="NAME")
    ] = None


@dataclass(frozen=True, kw_only=True)
class ModelConfig(LayerConfig):
    model: Annotated[
        str,
        Option(
            "A hub id, REPO:QUANT, a folder, a GGUF or checkpoint file, or a quoted pattern of rank files.",
            positional=True,
        ),
    ]
    revision: Annotated[
        str | None, Option("A hub model's branch, tag or commit. Default: main.", metavar="NAME")
    ] = None
    backend: Annotated[
        BackendChoice, Option("What runs a language model; auto is native if its family is.")
    ] = BackendChoice.AUTO
    quantize: Annotated[
        QuantizeChoice | None, Option("int8: all large weights. int4: the experts, and the rest in int8.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class HttpConfig:
    host: Annotated[str, Option("The address to serve HTTP on.", parse_host)] = "127.0.0.1"
    port: Annotated[int, Option("The port to serve HTTP on; 0 picks a free one.", parse_port, "PORT")] = 8000
    grpc_port: Annotated[
        int | None, Option("A port for single layers over gRPC. Default: none.", parse_port, "PORT")
    ] = None
    api_key: Annotated[
        str | None,
        Option("The key that HTTP clients must send. Default: none.", parse_secret, "KEY", secret=True),
    ] = field(default=None, repr=False)
    cors_origin: Annotated[
        Sequence[str],
        Option(
            "A web origin whose pages may call the server, or *. Repeat it.",
            parse_origin,
            "ORIGIN",
            repeated=True,
        ),
    ] = ()
    max_queue: Annotated[
        int, Option("The most open requests at a front end; a further one gets 429.", limits={"min": 1})
    ] = 1024
    served_model_name: Annotated[
        Sequence[str],
        Option(
            "The model's name over HTTP. Repeat it for aliases; * accepts any. Default: MODEL.",
            metavar="NAME",
            repeated=True,
        ),
    ] = ()
    chat_template: Annotated[
        Path | None, Option("A Jinja file to use in place of the model's own.", limits=_FILE)
    ] = None
    strict_requests: Annotated[bool, Option("Refuse a request's unknown fields, not ignore them.")] = False
    expert_metrics: Annotated[bool, Option("Give each expert its own series in /metrics.")] = False


@dataclass(frozen=True, kw_only=True)
class OffloadConfig:
    """None leaves a size to the planner."""

    expert_memory: Annotated[
        int | None, size_option("The most fast memory for each worker's experts. Default: what is free.")
    ] = None
    host_memory: Annotated[
        int | None,
        size_option("The most pinned RAM for GPU workers' offloaded experts. Default: half of what is free."),
    ] = None
    idle_offload: Annotated[
        float, _seconds("Offload an expert that is unused for this long; 0 never does.")
    ] = 300


@dataclass(frozen=True, kw_only=True)
class MemoryConfig(OffloadConfig):
    max_model_len: Annotated[
        int | None,
        Option(
            "The most tokens in a prompt and its answer. Default: what the KV cache holds.", limits={"min": 1}
        ),
    ] = None
    kv_memory: Annotated[
        int | None,
        size_option(
            "Memory for each router's KV cache. Default: what the experts leave; on a CPU, up to 4GiB."
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ComputeConfig:
    kernels: Annotated[
        KernelChoice, Option("auto follows the device. On a CPU, triton is interpreted, and slow.")
    ] = KernelChoice.AUTO
    threads: Annotated[
        int | None,
        Option(
            "Compute threads in each process. Default: one for each of its physical cores.",
            limits={"min": 1, "max": 1024},
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class PortsConfig:
    link_ports: Annotated[
        PortRange | None,
        Option(
            "The ports that gloo links and workers may listen on. Default: any.",
            parse_port_range,
            "FIRST-LAST",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class NodeConfig(ComputeConfig, PortsConfig):
    """Where one router or one worker runs."""

    device: Annotated[
        str | None, Option("cpu or cuda:N. Default: the fastest GPU.", parse_device, "DEVICE")
    ] = None
    claim_gpu: Annotated[
        Path | None, Option("Take a GPU that no other process has claimed in this folder.", limits=_FOLDER)
    ] = None
    model_path: Annotated[
        Path | None, Option("The model's folder or GGUF file on this host.", limits={"exists": True})
    ] = None
    core_offset: Annotated[int, internal()] = 0  # which of its cores its main thread takes


@dataclass(frozen=True, kw_only=True)
class DispatchConfig:
    link: Annotated[
        LinkChoice, Option("How rows reach workers; auto is nccl between GPUs, shm on one host, else gloo.")
    ] = LinkChoice.AUTO
    max_batch_tokens: Annotated[
        int, _batch_tokens("The most tokens in a step; longer prompts go in chunks.")
    ] = _DEFAULT_BATCH_TOKENS
    offload_batch_tokens: Annotated[
        int | None,
        _batch_tokens(
            "What steps may grow to when a GPU offloads. Default: --max-batch-tokens if given, or 4096."
        ),
    ] = None
    cuda_graphs: Annotated[
        AutoChoice, Option("auto replays a GPU's decode steps from CUDA graphs, on its workers too.")
    ] = AutoChoice.AUTO
    overlap: Annotated[
        AutoChoice, Option("auto runs attention beside the experts, where the workers have their own cores.")
    ] = AutoChoice.AUTO
    speculate: Annotated[
        AutoChoice, Option("auto verifies drafts of the next tokens, while that is measured to be faster.")
    ] = AutoChoice.AUTO
    replicas: Annotated[
        float | None,
        Option(
            "The most replicas of hot experts, as a part of all. Default: 0.25; 0 if workers share a CPU.",
            parse_fraction,
            "PART",
        ),
    ] = None
    rebalance: Annotated[float, _seconds("How often placement follows load and speeds; 0 never does.")] = 60
    stall_timeout: Annotated[
        float, _seconds("How long a process with work may make no progress before it is failed over.")
    ] = 30

    @property
    def largest_batch_tokens(self) -> int:
        is_given = not isinstance(self.max_batch_tokens, _NotGiven)
        return self.offload_batch_tokens or (self.max_batch_tokens if is_given else 4096)


@dataclass(frozen=True, kw_only=True)
class FailoverConfig:
    failover_wait: Annotated[
        float, _seconds("How long a request waits when no worker or no router is left.")
    ] = 60


@dataclass(frozen=True, kw_only=True)
class CertificateConfig:
    cluster_cert: Annotated[
        Path | None, Option("A certificate for the name expertd. Turns on TLS for gRPC.", limits=_FILE)
    ] = None
    cluster_ca: Annotated[
        Path | None, Option("The authority to trust. Default: --cluster-cert itself.", limits=_FILE)
    ] = None


@dataclass(frozen=True, kw_only=True)
class AuthConfig(CertificateConfig):
    cluster_token: Annotated[
        str | None,
        Option(
            "The secret that a cluster's processes share. Needed off loopback.",
            parse_secret,
            "TOKEN",
            secret=True,
        ),
    ] = field(default=None, repr=False)
    cluster_token_file: Annotated[
        Path | None,
        Option(
            "A file with the token, if none is given. If it is missing, it is made.",
            limits={"dir_okay": False},
        ),
    ] = None
    cluster_key: Annotated[Path | None, Option("The key of --cluster-cert.", limits=_FILE)] = None


LogLevelOption = Annotated[LogLevel, Option("The least severe message to log. Only error hides requests.")]


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    log_format: Annotated[LogFormat, Option("json writes one object a line.")] = LogFormat.TEXT
    log_level: LogLevelOption = LogLevel.INFO


@dataclass(frozen=True, kw_only=True)
class ClientConfig:
    url: Annotated[str | None, Option("The server. Default: http://127.0.0.1:8000.", metavar="URL")] = None
    api_key: Annotated[str | None, Option("The server's key, if it has one.", parse_secret, "KEY")] = field(
        default=None, repr=False
    )
