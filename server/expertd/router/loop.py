"""The router's main thread, which alone dispatches to the workers: it gives each kind of work a turn."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Protocol

from expertd.runtime.errors import ExpertdError

_WAITING_SECONDS = 0.02


class Workload(Protocol):
    @property
    def idle(self) -> bool:
        """Whether a step would have nothing to do."""

    @property
    def is_warm(self) -> bool:
        """Until then, a step that has nothing else to do prepares for later ones."""

    @property
    def open(self) -> int:
        """The requests that it has not answered yet."""

    def step(self) -> None: ...

    def expire(self, arrived_by: float, reason: str) -> None:
        """Takes the place of a step while there is no worker."""


class EngineLoop:
    """All but `run` may be called from any thread, or from a signal handler."""

    def __init__(self, unready_reason: Callable[[], str], timeout: float) -> None:
        """While `unready_reason` says why no worker can serve, a request waits for `timeout` seconds."""
        self._unready_reason, self._timeout = unready_reason, timeout
        self._outage = math.inf  # when the last worker went
        self.workloads: Sequence[Workload] = ()
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._deadline = math.inf
        self._failure = ""
        self._turns, self._is_asleep = 0, True

    @property
    def idle(self) -> bool:
        return all(workload.idle and not workload.open for workload in self.workloads)

    @property
    def draining(self) -> bool:
        return self._deadline < math.inf

    def turn(self) -> int | None:
        """A count that rises for as long as `run` goes round, or None while it has nothing to do."""
        has_work = not self._is_asleep or not all(workload.idle for workload in self.workloads)
        return self._turns if has_work else None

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
        self._is_asleep = False
        while not self.draining or (not self.idle and time.monotonic() < self._deadline):
            self._turns += 1
            while not self._wakes.empty():
                self._wakes.get()
            if self._failure:
                raise ExpertdError(self._failure)
            if all(workload.idle and workload.is_warm for workload in self.workloads):
                self._is_asleep = True
                with contextlib.suppress(Empty):
                    self._wakes.get(timeout=_WAITING_SECONDS if self.draining else None)
                self._is_asleep = False
            if unready_reason := self._unready_reason():
                self._wait(unready_reason)
                continue
            self._outage = math.inf
            for workload in self.workloads:
                if not (workload.idle and workload.is_warm):
                    workload.step()

    def _wait(self, unready_reason: str) -> None:
        self._outage = min(self._outage, time.monotonic())
        cutoff = time.monotonic() - self._timeout
        for workload in self.workloads:
            workload.expire(cutoff if self._outage <= cutoff else -math.inf, unready_reason)
        time.sleep(_WAITING_SECONDS)
