"""The further hosts and the link that a dry run imagines, and their parsers, which raise ValueError."""

import re
from dataclasses import dataclass

from expertd.runtime.sizes import parse_size

_NUMBER = r"([0-9]{0,9}\.?[0-9]{1,9})"
_BITS = {"k": 1e3, "m": 1e6, "g": 1e9}
_SECONDS = {"ms": 1e-3, "us": 1e-6}


@dataclass(frozen=True)
class ImaginedHost:
    memory: int  # that is free
    speed: float = 1.0  # as a multiple of this host's


@dataclass(frozen=True)
class ImaginedLink:
    bits_per_second: float = 1e9
    latency: float = 0.3e-3  # the seconds of a round trip, as ping shows it

    def __str__(self) -> str:
        prefix = "G" if self.bits_per_second >= _BITS["g"] else "M"
        rate = self.bits_per_second / _BITS[prefix.lower()]
        return f"{rate:g} {prefix}bit/s with round trips of {self.latency / _SECONDS['ms']:g} ms"


def parse_imagined_host(text: str) -> ImaginedHost:
    match = re.fullmatch(rf"([^,]+)(?:,\s*speed={_NUMBER})?", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a host such as 16GiB or 24GiB,speed=2; repeat the option for more")
    host = ImaginedHost(parse_size(match[1]), float(match[2] or 1))
    if not host.speed:
        raise ValueError("a host's speed must be above 0; this host's is 1")
    return host


def parse_imagined_link(text: str) -> ImaginedLink:
    pattern = rf"{_NUMBER}\s*([kmg])(?:bit|bit/s|bps)(?:,\s*{_NUMBER}\s*(ms|us))?"
    match = re.fullmatch(pattern, text.strip().lower())
    if not match or "Bps" in text:  # those are bytes
        raise ValueError(f"{text!r} is not a link such as 10Gbit or 100Mbit,2ms")
    rate, prefix, latency, unit = match.groups()
    if not float(rate):
        raise ValueError("a link's speed must be above 0")
    seconds = float(latency) * _SECONDS[unit] if latency else ImaginedLink.latency
    return ImaginedLink(float(rate) * _BITS[prefix], seconds)
