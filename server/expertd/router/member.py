"""A worker as the router sees it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from expertd.links.base import Computer, Link
from expertd.links.mailbox import Mailbox
from expertd.models.experts import ExpertId
from expertd.stats import ExpertStats, WorkerStats


class Control(Protocol):
    def load(self, experts: Sequence[ExpertId]) -> None: ...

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
    state: str = "joined"
    experts: int = 0
    stats: WorkerStats = field(default_factory=WorkerStats)
    dismissed: threading.Event = field(default_factory=threading.Event)  # no plan has it any more

    def refresh(self) -> None:
        self.stats = self.control.stats()
