"""Two-rank torch.distributed groups whose rendezvous goes through a `RendezvousStore`.

A dead rank takes down its whole group, and a group cannot admit a newcomer, so each link has its own.
"""

import contextlib
import gc
import ipaddress
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed

from expertd.links import gloo_listener, torch_private
from expertd.links.base import LinkError
from expertd.links.store import RENDEZVOUS_TIMEOUT, RendezvousStore
from expertd.planner.plan import NCCL_LINK_BYTES
from expertd.runtime import ports
from expertd.runtime.addresses import bind
from expertd.runtime.errors import ExpertdError
from expertd.runtime.sizes import format_size

log = logging.getLogger("expertd")
ROUTER, WORKER = 0, 1
# A wait that times out closes the group for good, even an idle one. Heartbeats decide who is dead.
_FOREVER = timedelta(days=3650)
_QUEUEING_SECONDS = 1.0
_DATA_TAG, _ABORT_TAG, TWO_PHASE_TAG = 0, 1, 2
# By default torch ends a process whose NCCL peer has failed, and polls the store for a request to dump.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": f"{RENDEZVOUS_TIMEOUT:.0f}",  # bounds the wait for a peer to connect
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
}
# A group's destructor joins its watchdog, which may take a minute after a failure. So none is destroyed.
_nccl_groups: list[Any] = []


class TorchStore(torch_private.Store):
    """Stands in for a TCPStore, which would listen on every interface."""

    def __init__(self, store: RendezvousStore, prefix: str) -> None:
        super().__init__()
        self._store, self._prefix = store, prefix
        self._own: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._own[key] = value.encode() if isinstance(value, str) else bytes(value)
        self._store.put(self._prefix + key, self._own[key])

    def get(self, key: str) -> bytes:
        return self._own[key] if key in self._own else self._store.get(self._prefix + key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def _stop_preempting() -> None:
    """gloo's thread wakes at each of a message's writes, and would push the writer off its core each time."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _create_device(host: str) -> Any:
    """A device listens on one port of `host` for as long as its group exists."""
    group: Any = torch.distributed.ProcessGroupGloo
    if not ports.is_restricted():
        return group.create_device(hostname=host)
    gc.collect()  # tracebacks keep a lost link in a cycle, and with it a port that other processes may need
    try:
        listener = ports.listen_in_range(host, partial(bind, listen=True))
    except ExpertdError as error:  # It costs this link only, and the next try may find a port.
        raise LinkError(str(error)) from error
    with listener, gloo_listener.listening_on(listener):
        return group.create_device(hostname=host)


class Pair(ABC):
    """One rank of a group. Failures raise RuntimeError."""

    device: torch.device
    _group: Any
    _peer: int

    def send(self, tensor: torch.Tensor, tag: int = _DATA_TAG) -> Any:
        return self._group.send([tensor], self._peer, tag)

    def receive(self, tensor: torch.Tensor, tag: int = _DATA_TAG) -> Any:
        """The message must be no larger than `tensor`, or gloo ends the process."""
        return self._group.recv([tensor], self._peer, tag)

    @abstractmethod
    def finish(self, transfers: Sequence[Any]) -> None:
        """Whatever is done after this sees the transfers complete."""

    @abstractmethod
    def abort(self) -> None: ...


class GlooPair(Pair):
    """Moves host tensors."""

    device = torch.device("cpu")

    def __init__(self, store: RendezvousStore, rank: int, host: str) -> None:
        self._peer = 1 - rank
        self._store = TorchStore(store, "gloo/")  # C++ does not keep the Python object alive
        group: Any = torch.distributed.ProcessGroupGloo
        with ThreadPoolExecutor(1, initializer=_stop_preempting) as thread:  # gloo's thread inherits that
            device = thread.submit(_create_device, host).result()
        options = torch_private.gloo_options(device, timedelta(seconds=RENDEZVOUS_TIMEOUT))
        self._group = group(self._store, rank, 2, options)

    def finish(self, transfers: Sequence[Any]) -> None:
        for transfer in transfers:
            transfer.wait(_FOREVER)

    def abort(self) -> None:
        """The group's own `abort` leaves a waiter blocked. A receive that times out wakes it."""
        with contextlib.suppress(RuntimeError):
            self._group.recv([torch.empty(1)], self._peer, _ABORT_TAG).wait(timedelta(milliseconds=1))


class NcclPair(Pair):
    """Moves device tensors, and never makes the host wait for one.

    torch runs each transfer on the group's own stream. An event makes that wait for the work queued so far,
    and `finish` makes the current stream wait for the transfer. Only `abort` ends one whose peer has died.
    """

    def __init__(self, store: RendezvousStore, rank: int, host: str, device: str) -> None:
        os.environ.update(_NCCL_SETTINGS)
        if ipaddress.ip_address(host).is_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL would listen on an outer interface
        self.device, self._peer = torch.device(device), 1 - rank
        self._use_device()
        self._aside = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._store = TorchStore(store, "nccl/")
        group: Any = getattr(torch.distributed, "ProcessGroupNCCL")  # noqa: B009 (a CPU build has none)
        options = group.Options(is_high_priority_stream=True)
        options.config.blocking = 0  # a blocking communicator cannot be aborted safely
        torch_private.set_timeout(options, timedelta(seconds=RENDEZVOUS_TIMEOUT))
        self._group = group(self._store, rank, 2, options)
        _nccl_groups.append(self._group)
        # torch would let one thread free the communicator while another queues a transfer on it.
        self._lock = threading.Lock()
        self._aborted = threading.Lock()  # taken once, and never released

    def connect(self, rank: int) -> None:
        """NCCL connects each direction at its first use, so that is done now and not in a request."""
        free = self._free_memory()
        with self._usable():
            self._group.eager_connect_single_device(self.device)
        with self.aside():
            probe = torch.zeros(1, device=self.device)
            for transfer in (self.send, self.receive) if rank == ROUTER else (self.receive, self.send):
                self.finish([transfer(probe)])
            probe.item()
        if (taken := free - self._free_memory()) > NCCL_LINK_BYTES:
            sizes = format_size(taken), self.device, format_size(NCCL_LINK_BYTES)
            log.warning("an nccl link took %s of %s, but %s were planned; lower --expert-memory", *sizes)

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Leaves the stream that is serving, which would otherwise wait for this peer too."""
        return torch.cuda.stream(self._aside)

    def send(self, tensor: torch.Tensor, tag: int = _DATA_TAG) -> Any:
        with self._usable():
            return super().send(tensor, tag)

    def receive(self, tensor: torch.Tensor, tag: int = _DATA_TAG) -> Any:
        with self._usable():
            return super().receive(tensor, tag)

    def finish(self, transfers: Sequence[Any]) -> None:
        for transfer in transfers:
            transfer.wait()  # with a timeout, it would block the host

    def abort(self) -> None:
        """NCCL ends the transfers at once, but returns only when the graphs that hold any are destroyed."""
        if self._aborted.acquire(blocking=False):
            threading.Thread(target=self._abort, name="abort", daemon=True).start()

    def _abort(self) -> None:
        """A transfer that is being queued may finish that first, unless it is stuck behind a full queue."""
        if self._lock.acquire(timeout=_QUEUEING_SECONDS):
            self._lock.release()
        with contextlib.suppress(RuntimeError):
            self._use_device()
            self._group.abort()

    def _use_device(self) -> None:
        """A new thread starts on GPU 0, where it would make a context of its own."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def _free_memory(self) -> int:
        """What torch takes or gives back meanwhile, for other threads, does not count."""
        if self.device.type != "cuda":
            return 0
        return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)

    @contextlib.contextmanager
    def _usable(self) -> Iterator[None]:
        with self._lock:
            if self._aborted.locked():
                raise RuntimeError("the link was aborted")
            yield
