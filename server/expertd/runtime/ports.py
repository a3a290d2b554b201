"""The range of ports to which --link-ports holds this process, wherever it would take any free one."""

import contextlib
import random
from collections.abc import Callable
from typing import TypeVar

from expertd.runtime.addresses import Address, bind
from expertd.runtime.errors import ExpertdError

T = TypeVar("T")
_allowed = range(0)


def restrict(first: int, last: int) -> None:
    global _allowed
    _allowed = range(first, last + 1)


def is_restricted() -> bool:
    return bool(_allowed)


def listen_in_range(host: str, listen: Callable[[Address], T]) -> T:
    """Tries the ports until `listen` raises no ExpertdError."""
    bind(Address(host, 0), listen=False).close()  # raises if the fault is the host's, and not a port's
    # The order is random, since a host's workers all come here at the same moment.
    for port in random.sample(_allowed, len(_allowed)):
        with contextlib.suppress(ExpertdError):
            return listen(Address(host, port))
    raise ExpertdError(
        f"no port of --link-ports {_allowed[0]}-{_allowed[-1]} is free on {host}; widen the range, "
        "since each worker and each end of a link takes one, and a lost link keeps its own for a while"
    )
