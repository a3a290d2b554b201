"""Each command's config. The supervisor derives its children's from its own, by the options' names."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from expertd.config.groups import (
    AuthConfig,
    CertificateConfig,
    ClientConfig,
    ComputeConfig,
    DispatchConfig,
    FailoverConfig,
    HttpConfig,
    LayerConfig,
    LogConfig,
    LogLevelOption,
    MemoryConfig,
    ModelConfig,
    NodeConfig,
    OffloadConfig,
    PortsConfig,
    size_option,
)
from expertd.config.imagined import ImaginedHost, ImaginedLink, parse_imagined_host, parse_imagined_link
from expertd.config.option import Option, internal
from expertd.config.values import (
    LogLevel,
    parse_addresses,
    parse_advertised,
    parse_devices,
    parse_name,
    parse_sizes,
)
from expertd.runtime.addresses import Address
from expertd.runtime.errors import ExpertdError

_LISTEN = Option("Where the router takes front ends and workers.", Address.parse, "HOST:PORT")
_MAX_TOKENS = Option("The most tokens in an answer.", limits={"min": 1})
_JSON = Option("Write one JSON object a line.")
# What a shell makes of a pattern of rank files that was not quoted.
_EXTRA = Option("", metavar="", repeated=True, positional=True, variable=False, hidden=True)


def _addresses(help: str) -> Option:
    return Option(
        f"{help} Repeat it, or use commas, for several.", parse_addresses, "HOST:PORT", repeated=True
    )


def _refuse_extra(extra: Sequence[str]) -> None:
    if extra:
        raise ExpertdError(f"{extra[0]} is one argument too many; put a pattern of rank files in quotes")


@dataclass(frozen=True, kw_only=True)
class ServeConfig(
    ModelConfig,
    HttpConfig,
    MemoryConfig,
    ComputeConfig,
    DispatchConfig,
    PortsConfig,
    FailoverConfig,
    AuthConfig,
    LogConfig,
):
    more: Annotated[Sequence[str], _EXTRA] = ()
    workers: Annotated[
        int | None,
        Option(
            "Worker processes. Default: one for each GPU but the router's; on a CPU, two or one a NUMA node.",
            limits={"min": 0},
        ),
    ] = None
    routers: Annotated[
        int,
        Option(
            "Routers, which share the workers. They take the first devices, and ports from --listen's on.",
            limits={"min": 1, "max": 64},
        ),
    ] = 1
    devices: Annotated[
        Sequence[str] | None,
        Option(
            "Each router's device, then each worker's, as in 1,0,cpu. Default: every GPU, the fastest first.",
            parse_devices,
            "LIST",
        ),
    ] = None
    listen: Annotated[Address | None, _LISTEN] = None
    dry_run: Annotated[bool, Option("Load no weights, and print what each process would hold.")] = False
    imagine_ram: Annotated[int | None, size_option("For --dry-run: the host's free memory.")] = None
    imagine_gpus: Annotated[
        Sequence[int] | None,
        Option("For --dry-run: each GPU's memory, as in 24GiB,24GiB, or none.", parse_sizes, "SIZES"),
    ] = None
    estimate: Annotated[bool, Option("For --dry-run: time this host, and estimate tokens/s.")] = False
    imagine_host: Annotated[
        Sequence[ImaginedHost],
        Option(
            "For --dry-run: estimate with a further host, as in 16GiB or 24GiB,speed=2. Repeat it for more.",
            parse_imagined_host,
            "HOST",
            repeated=True,
        ),
    ] = ()
    imagine_link: Annotated[
        ImaginedLink | None,
        Option(
            "For --dry-run: the speed and round trip of the link to those hosts. Default: 1Gbit,0.3ms.",
            parse_imagined_link,
            "LINK",
        ),
    ] = None
    log_level: LogLevelOption = LogLevel.WARNING

    def __post_init__(self) -> None:
        _refuse_extra(self.more)
        if not self.dry_run and (self.imagine_ram, self.imagine_gpus) != (None, None):
            raise ExpertdError("--imagine-ram and --imagine-gpus need --dry-run")
        if not self.dry_run and self.wants_estimate:
            raise ExpertdError("--estimate, --imagine-host and --imagine-link need --dry-run")

    @property
    def wants_estimate(self) -> bool:
        return bool(self.estimate or self.imagine_host or self.imagine_link)


@dataclass(frozen=True, kw_only=True)
class RouterConfig(
    ModelConfig, MemoryConfig, NodeConfig, DispatchConfig, FailoverConfig, AuthConfig, LogConfig
):
    listen: Annotated[Address, _LISTEN]
    workers: Annotated[
        int | None,
        Option("Workers that must join before it serves. Default: 0 on a GPU, else 1.", limits={"min": 0}),
    ] = None
    host_state: Annotated[str | None, internal()] = None  # it then plans for the whole host
    index: Annotated[int, internal()] = 0  # among the supervisor's routers


@dataclass(frozen=True, kw_only=True)
class WorkerConfig(OffloadConfig, NodeConfig, AuthConfig, LogConfig):
    join: Annotated[Sequence[Address], _addresses("The router to work for.")]
    name: Annotated[
        str | None, Option("The worker's id. Default: its host's name and a suffix.", parse_name, "NAME")
    ] = None
    bind: Annotated[
        Address | None,
        Option(
            "Where the worker listens. Default: a free port, on the way to the router.",
            Address.parse,
            "HOST:PORT",
        ),
    ] = None
    # Port 0 stands for the one that it listens on.
    advertise: Annotated[
        Address | None,
        Option("The address at which routers reach this worker.", parse_advertised, "HOST[:PORT]"),
    ] = None
    fetch_cache: Annotated[
        int | None,
        size_option(
            "The most disk for experts fetched from a router. Default: 1.2 times the worker's share."
        ),
    ] = None
    index: Annotated[int | None, internal("--seat")] = None  # among the supervisor's workers


@dataclass(frozen=True, kw_only=True)
class ApiConfig(HttpConfig, FailoverConfig, AuthConfig, LogConfig):
    router: Annotated[Sequence[Address], _addresses("The router to serve.")]
    fd: Annotated[int | None, internal()] = None  # of a socket that is already listening


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(CertificateConfig):
    address: Annotated[Address, Option("", Address.parse, "HOST:PORT", positional=True, variable=False)]
    live: Annotated[bool, Option("Ask only whether it answers.")] = False


@dataclass(frozen=True, kw_only=True)
class ConvertConfig(LayerConfig):
    source: Annotated[
        str, Option("A checkpoint file, or a quoted pattern of rank files.", positional=True, variable=False)
    ]
    output: Annotated[Path, Option("The folder to make.", positional=True, variable=False)]
    more: Annotated[Sequence[str], _EXTRA] = ()

    def __post_init__(self) -> None:
        _refuse_extra(self.more)


@dataclass(frozen=True, kw_only=True)
class ChatConfig(ClientConfig):
    message: Annotated[
        Sequence[str],
        Option(
            "Ask this once. A - stands for standard input.", repeated=True, positional=True, variable=False
        ),
    ] = ()
    system: Annotated[str | None, Option("A system message.", metavar="TEXT")] = None
    temperature: Annotated[float | None, Option("Default: the model's own.", limits={"min": 0, "max": 2})] = (
        None
    )
    max_tokens: Annotated[int | None, _MAX_TOKENS] = None


@dataclass(frozen=True, kw_only=True)
class StatusConfig(ClientConfig):
    watch: Annotated[bool, Option("Look again every second.")] = False
    json: Annotated[bool, _JSON] = False


@dataclass(frozen=True, kw_only=True)
class BenchConfig(ClientConfig):
    concurrency: Annotated[int, Option("Requests that are open at once.", limits={"min": 1, "max": 4096})] = 1
    requests: Annotated[
        int | None,
        Option("Requests in all. Default: --concurrency, and at least 4.", limits={"min": 1, "max": 10**6}),
    ] = None
    prompt_words: Annotated[
        int, Option("Pad each prompt to this many words.", limits={"min": 0, "max": 10**6})
    ] = 0
    max_tokens: Annotated[int, _MAX_TOKENS] = 64
    model: Annotated[
        str | None, Option("The model to ask for, if the server needs a name.", variable=False)
    ] = None
    json: Annotated[bool, _JSON] = False
