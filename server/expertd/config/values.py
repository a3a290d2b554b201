"""The values that options take: their choices, and parsers that raise ValueError."""

import re
from enum import StrEnum
from typing import NamedTuple

from expertd.runtime.addresses import Address
from expertd.runtime.sizes import parse_size


class LinkChoice(StrEnum):
    AUTO = "auto"
    SHM = "shm"
    GLOO = "gloo"
    NCCL = "nccl"


class AutoChoice(StrEnum):
    AUTO = "auto"
    OFF = "off"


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


def parse_host(text: str) -> str:
    if not text:
        raise ValueError("it is empty; give 0.0.0.0 for every interface, or 127.0.0.1 for this host alone")
    return text


def parse_port(text: str) -> int:
    if text.startswith("tcp://"):
        raise ValueError(
            f"{text!r} comes from a Kubernetes Service named expertd; set enableServiceLinks: false"
        )
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


class PortRange(NamedTuple):
    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"


def parse_port_range(text: str) -> PortRange:
    match = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) <= 65535:
        raise ValueError(f"{text!r} is not a range of ports such as 7100-7199")
    return PortRange(int(match[1]), int(match[2]))


def parse_seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text):
        raise ValueError(f"{text!r} is not a number of seconds")
    return float(text)


def parse_fraction(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text):
        raise ValueError(f"{text!r} is not a number such as 0.25")
    return float(text)


def parse_secret(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,1024}", text.strip()):
        raise ValueError("it must be ASCII letters, digits and punctuation")
    return text.strip()


def parse_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.:-]{1,128}", text):
        raise ValueError(f"{text!r} must be letters, digits and _.:-")
    return text


def parse_origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+/?", text):
        raise ValueError(f"{text!r} is not an origin such as https://example.com, or *")
    return text.removesuffix("/")


def parse_advertised(text: str) -> Address:
    bare = text.endswith("]") or text.count(":") > 1 > text.count("[") or ":" not in text
    address = Address.parse(f"{text}:0" if bare else text)
    if address.is_wildcard:
        raise ValueError(f"no router can connect to {address.host}; --bind takes such an address")
    return address


def parse_addresses(text: str) -> list[Address]:
    return [Address.parse(part) for part in text.split(",") if part] or [Address.parse(text)]


def parse_device(text: str) -> str:
    name = text.strip().lower()
    if name == "cpu":
        return name
    if match := re.fullmatch(r"cuda|(?:cuda:)?([0-9]+)", name):
        return f"cuda:{int(match[1] or 0)}"
    raise ValueError(f"{text!r} is not a device such as cpu, cuda:1 or 1")


def parse_devices(text: str) -> tuple[str, ...]:
    return tuple(map(parse_device, text.split(",")))


def parse_sizes(text: str) -> tuple[int, ...]:
    return tuple(parse_size(size) for size in text.split(",") if size != "none")
