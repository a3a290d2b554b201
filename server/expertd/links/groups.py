"""Two-rank torch.distributed groups that meet through a mailbox.

A dead rank takes down its whole group, and a group cannot admit a newcomer, so each link has its own.
"""

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroupGloo, Store

from expertd.links.mailbox import MEETING_SECONDS, Mailbox

ROUTER, WORKER = 0, 1
# A wait that times out closes the group for good, even an idle one. Heartbeats decide who is dead.
_FOR_EVER = timedelta(days=3650)
_DATA_TAG, _ABORT_TAG = 0, 1


class MailboxStore(Store):
    """Stands in for a TCPStore, which would listen on every interface."""

    def __init__(self, mailbox: Mailbox, prefix: str) -> None:
        super().__init__()
        self._mailbox, self._prefix = mailbox, prefix
        self._own: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._own[key] = value.encode() if isinstance(value, str) else bytes(value)
        self._mailbox.put(self._prefix + key, self._own[key])

    def get(self, key: str) -> bytes:
        return self._own[key] if key in self._own else self._mailbox.get(self._prefix + key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class GlooPair:
    """Moves host tensors. Failures raise RuntimeError."""

    device = torch.device("cpu")

    def __init__(self, mailbox: Mailbox, rank: int, host: str) -> None:
        self._peer = 1 - rank
        self._store = MailboxStore(mailbox, "gloo/")  # C++ does not keep the Python object alive
        group: Any = ProcessGroupGloo
        options = group._Options()  # private, but the only way to choose the address
        options._devices = [group.create_device(hostname=host)]
        options._threads = 1
        options._timeout = timedelta(seconds=MEETING_SECONDS)
        self._group = group(self._store, rank, 2, options)

    def send(self, tensor: torch.Tensor) -> Any:
        return self._group.send([tensor], self._peer, _DATA_TAG)

    def receive(self, tensor: torch.Tensor) -> Any:
        """The message must be no larger than `tensor`, or gloo ends the process."""
        return self._group.recv([tensor], self._peer, _DATA_TAG)

    def finish(self, transfers: Sequence[Any]) -> None:
        for transfer in transfers:
            transfer.wait(_FOR_EVER)

    def abort(self) -> None:
        """The group's own `abort` leaves a waiter blocked. A receive that times out wakes it."""
        with contextlib.suppress(RuntimeError):
            self._group.recv([torch.empty(1)], self._peer, _ABORT_TAG).wait(timedelta(milliseconds=1))
