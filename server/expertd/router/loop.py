"""The router's main thread, which alone uses the pool: it gives each kind of work a turn."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Protocol

from expertd.errors import ExpertdError

_WAITING_SECONDS = 0.02


class Lane(Protocol):
    @property
    def idle(self) -> bool:
        """Whether a step would have nothing to do."""

    @property
    def open(self) -> int:
        """The requests that it has not answered yet."""

    def step(self) -> None: ...

    def expire(self, arrived_by: float, reason: str) -> None:
        """Takes the place of a step while there is no worker."""


class Loop:
    """All but `run` may be called from any thread, or from a signal handler."""

    def __init__(self, trouble: Callable[[], str], patience: float) -> None:
        """`trouble` says why the pool cannot serve. A request waits through that for `patience` seconds."""
        self._trouble, self._patience, self._outage = trouble, patience, math.inf
        self.lanes: Sequence[Lane] = ()
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._deadline, self._failure = math.inf, ""

    @property
    def idle(self) -> bool:
        return all(lane.idle and not lane.open for lane in self.lanes)

    @property
    def draining(self) -> bool:
        return self._deadline < math.inf

    def wake(self) -> None:
        self._wakes.put(None)

    def drain(self, seconds: float) -> None:
        """Makes `run` return once nothing is open, or after so long."""
        self._deadline = time.monotonic() + seconds
        self.wake()

    def fail(self, reason: str) -> None:
        """Makes `run` raise."""
        self._failure = reason
        self.wake()

    def run(self) -> None:
        while not self.draining or (not self.idle and time.monotonic() < self._deadline):
            while not self._wakes.empty():
                self._wakes.get()
            if self._failure:
                raise ExpertdError(self._failure)
            if all(lane.idle for lane in self.lanes):
                with contextlib.suppress(Empty):
                    self._wakes.get(timeout=_WAITING_SECONDS if self.draining else None)
            if trouble := self._trouble():
                self._wait(trouble)
                continue
            self._outage = math.inf
            for lane in self.lanes:
                if not lane.idle:
                    lane.step()

    def _wait(self, trouble: str) -> None:
        self._outage = min(self._outage, time.monotonic())
        cutoff = time.monotonic() - self._patience
        for lane in self.lanes:
            lane.expire(cutoff if self._outage <= cutoff else -math.inf, trouble)
        time.sleep(_WAITING_SECONDS)
