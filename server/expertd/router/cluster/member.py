"""A worker as the router sees it."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from expertd.links.base import Executor, Link
from expertd.links.store import RendezvousStore
from expertd.rpc.stats import ExpertStats, WorkerStats
from expertd.runtime.errors import Superseded, Unavailable
from expertd.runtime.watchdog import Activity
from expertd.weights.experts import ExpertId
from expertd_kernels import Host


class Control(Protocol):
    def load(self, experts: Sequence[ExpertId]) -> None: ...

    def measure(self) -> float: ...

    def stats(self) -> WorkerStats: ...

    def experts(self) -> ExpertStats: ...

    def activity(self) -> Activity: ...


class LocalWorker(Control, Protocol):
    """A worker in the router's own process."""

    @property
    def executor(self) -> Executor: ...


@dataclass(eq=False)
class Member:
    """Only its own methods change it, but for `awaited` and `probed`."""

    id: str
    pid: int
    host: str
    device: str
    link: Link
    control: Control
    store: RendezvousStore  # closing it aborts the link and ends the membership
    processor: str = ""  # equal for workers that share their cores
    competes: bool = True  # with the router, for cores or a GPU

    def __post_init__(self) -> None:
        self.stats = WorkerStats()
        self.refreshed = 0.0  # when `stats` came
        self.placed: Host | None = None  # bool [N], by its own account; None until it is warm
        self.placement = 0  # the version of `placed`
        self.loading = 0  # how many experts it was last told to load
        self.round_trips = 0
        self.round_trip_seconds = 0.0
        self.in_use = threading.RLock()  # held from a post on its link until the reply has been read
        self.awaited = self.probed = False  # whether a step, or a probe, may be waiting for it
        self._refreshing = threading.Lock()

    @property
    def state(self) -> str:
        if self.stats.draining:
            return "draining"
        return "ready" if self.placed is not None else "loading" if self.loading else "joined"

    def load(self, experts: Sequence[ExpertId]) -> None:
        """Places these experts on the worker. One that cannot load them is dropped."""
        self.loading = len(experts)
        try:
            self.control.load(experts)
        except Superseded:
            raise
        except Exception as error:
            self.store.close(f"it could not load its experts: {error}")
            raise Unavailable(str(error)) from error

    def refresh(self) -> bool:
        """Fetches the worker's statistics. Returns whether they bear on routing or placement."""
        with self._refreshing:
            before = self.stats
            now = self.stats = self.control.stats()
            self.refreshed = time.monotonic()
            if moved := now.placement != self.placement:
                report = self.control.experts()
                self.placed, self.placement = np.array(report.placed), report.placement
            return moved or before.draining != now.draining or before.rebalancer != now.rebalancer

    def count_round_trip(self, seconds: float, count: int = 1) -> None:
        self.round_trips += count
        self.round_trip_seconds += seconds
