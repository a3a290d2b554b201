"""One request's generations: how many are open at the routers, and the outputs that wait to be read."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from expertd.api.connection import Connection
from expertd_protos import router_pb2

# The requests with several choices divide these between them. Each can always have one generation open.
_MAX_OPEN, _MAX_OPEN_BYTES = 1024, 4 << 20
# Generation pauses when so much has been unread for so long.
_MAX_UNREAD_BYTES, _UNREAD_SECONDS = 256 << 10, 1.0
_OUTPUT_OVERHEAD = 256  # bytes of memory beyond its encoded size


@dataclass(eq=False)
class InFlight:
    stream: "GenerationStream"
    index: int
    generation: router_pb2.Generation  # includes the tokens generated so far
    nbytes: int  # at its start
    crashes: int = 0
    assigned: tuple[Connection["InFlight"], int] | None = None
    deadline: asyncio.TimerHandle | None = None  # set while it waits for a router


class Routers(Protocol):
    batches: int  # the open requests that have several choices

    def dispatch(self, entry: InFlight) -> None:
        """Starts it, or resumes it after the tokens that it has."""

    def abort(self, entry: InFlight) -> None: ...


class _Unread(NamedTuple):
    choice: int
    output: router_pb2.Output
    nbytes: int
    arrived: float


class GenerationStream:
    """Yields each output with its generation's index, until all have ended.

    To pause, it cancels its generations, and resumes them later as it would after a failover.
    """

    def __init__(self, generations: Iterator[router_pb2.Generation], routers: Routers) -> None:
        self._unstarted, self._routers = enumerate(generations), routers
        self._open: dict[int, InFlight] = {}
        self._open_bytes = self._unread_bytes = 0
        self._unread = deque[_Unread]()
        self._arrival = asyncio.Event()
        self._is_paused = False

    def __aiter__(self) -> "GenerationStream":
        return self

    async def __anext__(self) -> tuple[int, router_pb2.Output]:
        while True:
            if not self._unread:
                self._resume()
                self._start_more()
                if not self._open:
                    raise StopAsyncIteration
                self._arrival.clear()
                await self._arrival.wait()
            index, output, nbytes, _ = self._unread.popleft()
            self._unread_bytes -= nbytes
            if index in self._open:
                if output.finish:
                    self.cancel(index)
                return index, output

    def put(self, entry: InFlight, output: router_pb2.Output) -> None:
        unread = _Unread(entry.index, output, output.ByteSize() + _OUTPUT_OVERHEAD, time.monotonic())
        self._unread.append(unread)
        self._unread_bytes += unread.nbytes
        self._arrival.set()
        is_stale = unread.arrived - self._unread[0].arrived > _UNREAD_SECONDS
        if is_stale and self._unread_bytes > _MAX_UNREAD_BYTES and not self._is_paused:
            self._is_paused = True
            for one in self._open.values():
                self._routers.abort(one)

    def cancel(self, index: int) -> None:
        if entry := self._open.pop(index, None):
            self._open_bytes -= entry.nbytes
            self._routers.abort(entry)

    def close(self) -> None:
        for index in list(self._open):
            self.cancel(index)

    def _resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            for entry in self._open.values():
                self._routers.abort(entry)  # a failover may have resumed it
                self._routers.dispatch(entry)

    def _start_more(self) -> None:
        shares = max(self._routers.batches, 1)
        while len(self._open) * shares < _MAX_OPEN and self._open_bytes * shares < _MAX_OPEN_BYTES:
            index, generation = next(self._unstarted, (0, None))
            if generation is None:
                break
            entry = self._open[index] = InFlight(self, index, generation, generation.ByteSize())
            self._open_bytes += entry.nbytes
            self._routers.dispatch(entry)
