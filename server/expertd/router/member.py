"""A worker as the router sees it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from expertd.links.base import Computer, Link
from expertd.links.mailbox import Mailbox
from expertd.models.experts import ExpertId
from expertd.router.shares import Speed
from expertd.stats import ExpertStats, WorkerStats
from expertd_kernels import Host


class Control(Protocol):
    def load(self, experts: Sequence[ExpertId]) -> None: ...

    def measure(self) -> float: ...

    def stats(self) -> WorkerStats: ...

    def experts(self) -> ExpertStats: ...


class LocalWorker(Control, Computer, Protocol):
    """A worker in the router's own process."""


@dataclass(eq=False)
class Member:
    id: str
    pid: int
    host: str
    device: str
    link: Link
    control: Control
    mailbox: Mailbox  # closing it aborts the link and ends the membership
    processor: str = ""  # equal for workers that share their cores
    link_speed: Speed = field(default_factory=lambda: Speed(0.0, 0.0))
    speed: Speed | None = None  # as placement takes it, once it has been compared with others
    stats: WorkerStats = field(default_factory=WorkerStats)
    placed: Host | None = None  # bool [N], by its own account; None until it is warm
    placement: int = 0  # the version of `placed`
    experts: int = 0  # how many it is sent rows for, or is loading
    in_call: bool = False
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
            if moved := self.stats.placement != self.placement:
                report = self.control.experts()
                self.placed, self.placement = np.array(report.placed), report.placement
            return moved or (before.draining, before.rebalancer) != (
                self.stats.draining,
                self.stats.rebalancer,
            )
