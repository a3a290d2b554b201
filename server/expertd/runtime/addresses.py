"""HOST:PORT addresses, and the sockets bound to them."""

import ipaddress
import socket
from typing import NamedTuple, Self

from expertd.runtime.errors import ExpertdError

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"{text!r} is not HOST:PORT")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        return self.host in _WILDCARDS

    def is_loopback(self) -> bool:
        try:
            found = socket.getaddrinfo(self.host, None)
        except OSError as error:
            raise ExpertdError(f"cannot resolve {self.host}: {error.strerror}") from error
        return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)

    def dialable(self) -> "Address":
        """Where a process on this host reaches a server that listens here."""
        return Address(_WILDCARDS.get(self.host, self.host), self.port)


def own_host_towards(peer: Address) -> str:
    """The address by which `peer` can reach this host. A host's own name often resolves to loopback."""
    found = socket.getaddrinfo(peer.host, peer.port, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # chooses a route, and sends nothing
        return str(probe.getsockname()[0])


def outward_host(listening: Address) -> str:
    """Where other hosts reach a server that listens here: on the default route, if there is a choice."""
    if not listening.is_wildcard:
        return listening.host
    try:
        return own_host_towards(Address("2001:db8::1" if ":" in listening.host else "192.0.2.1", 9))
    except OSError:
        return socket.gethostname()


def bind(address: Address, *, listen: bool) -> socket.socket:
    """Without `listen`, this only keeps the port free for a server that another process will start."""
    bound = socket.socket(
        socket.AF_INET6 if ":" in address.host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
        if listen:
            bound.listen(2048)
    except OSError as error:
        bound.close()
        raise ExpertdError(f"cannot listen on {address}: {error.strerror}") from error
    return bound
