"""A worker as the router sees it."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from expertd.links.base import Executor, Link, LinkError
from expertd.links.store import RendezvousStore
from expertd.router.placement.quotas import Speed
from expertd.rpc.stats import ExpertStats, WorkerStats
from expertd.weights.experts import ExpertId
from expertd_kernels import Host

# A worker that ends a link says why over gRPC, a moment later.
_REASON_SECONDS = 0.2


class Control(Protocol):
    def load(self, experts: Sequence[ExpertId]) -> None: ...

    def measure(self) -> float: ...

    def stats(self) -> WorkerStats: ...

    def experts(self) -> ExpertStats: ...


class LocalWorker(Control, Executor, Protocol):
    """A worker in the router's own process."""


@dataclass(eq=False)
class Member:
    id: str
    pid: int
    host: str
    device: str
    link: Link
    control: Control
    store: RendezvousStore  # closing it aborts the link and ends the membership
    processor: str = ""  # equal for workers that share their cores
    speed: Speed | None = None  # as placement takes it, once it has been compared with others
    stats: WorkerStats = field(default_factory=WorkerStats)
    refreshed: float = 0.0  # when `stats` came
    placed: Host | None = None  # bool [N], by its own account; None until it is warm
    placement: int = 0  # the version of `placed`
    experts: int = 0  # how many it is sent rows for, or is loading
    in_use: "threading.RLock" = field(
        default_factory=threading.RLock
    )  # its link, until the reply has been read
    round_trips: int = 0
    round_trip_seconds: float = 0.0
    dismissed: threading.Event = field(default_factory=threading.Event)  # no plan has it any more
    _updating: threading.Lock = field(default_factory=threading.Lock)

    @property
    def state(self) -> str:
        if self.stats.draining:
            return "draining"
        return "ready" if self.placed is not None else "loading" if self.experts else "joined"

    def refresh(self) -> bool:
        """Asks the worker how it is. True if the answer bears on the plan."""
        with self._updating:
            before, self.stats = self.stats, self.control.stats()
            self.refreshed = time.monotonic()
            if moved := self.stats.placement != self.placement:
                report = self.control.experts()
                self.placed, self.placement = np.array(report.placed), report.placement
            return moved or (before.draining, before.rebalancer) != (
                self.stats.draining,
                self.stats.rebalancer,
            )

    def lose(self, error: LinkError) -> None:
        """Its link has failed. Returns when no plan has it."""
        self.store.wait_closed(_REASON_SECONDS)
        self.store.close(str(error))
        self.link.abort()
        self.dismissed.wait()  # another thread may have closed it, and not yet changed the plan
