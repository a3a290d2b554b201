"""uvicorn's server, with this project's settings and its way of stopping."""

import asyncio
import contextlib
import ctypes
import heapq
import resource
import signal
import time
from functools import partial
from types import FrameType
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from expertd.api.http.client_socket import KEEP_ALIVE_SECONDS, MAX_HEAD, ClientSocket
from expertd.api.router_client import RouterClient
from expertd.runtime.process import DRAIN_SECONDS

_MAX_IDLE = 2048  # connections without a request
_OWN_DESCRIPTORS = 128  # for routers, files and children
_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD = -3, -1


class HttpServer(uvicorn.Server):
    """SIGTERM lets open requests finish. Ctrl-C, or a second signal, ends them with an error."""

    def __init__(self, app: ASGIApp, router: RouterClient) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            http=cast(type[ClientSocket], partial(ClientSocket, on_connect=self._keep_descriptors_free)),
            h11_max_incomplete_event_size=MAX_HEAD,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._router, self._loop = router, asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        self._max_connections = _raise_descriptor_limit() - _OWN_DESCRIPTORS
        _return_large_blocks()

    def stop(self) -> None:
        self.should_exit = True
        self._loop.call_soon_threadsafe(self._stopping.set)

    async def main_loop(self) -> None:
        """It renews the Date header each second. uvicorn's own wakes ten times as often."""
        while not await self.on_tick(0):
            self._close_stale_connections()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), 1)

    @property
    def _connections(self) -> list[ClientSocket]:
        return cast(list[ClientSocket], list(self.server_state.connections))

    def _close_stale_connections(self) -> None:
        now = time.monotonic()
        for connection in self._connections:
            connection.enforce_deadlines(now)
        self._close_excess_connections()

    def _keep_descriptors_free(self) -> None:
        """A burst would otherwise take them all before the next tick."""
        if len(self.server_state.connections) > self._max_connections:
            self._close_excess_connections()

    def _close_excess_connections(self) -> None:
        """The longest idle go early, so that silent ones cannot lock others out."""
        connections = self._connections
        idle = [connection for connection in connections if connection.idle]
        excess = max(len(idle) - _MAX_IDLE, len(connections) - self._max_connections)
        for connection in heapq.nsmallest(excess, idle, key=lambda one: one.idle_since):
            connection.transport.close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        grace = 0 if sig == signal.SIGINT or self.should_exit else DRAIN_SECONDS
        self._loop.call_soon_threadsafe(self._loop.call_later, grace, self._end_requests)
        self.stop()

    def _end_requests(self) -> None:
        self._router.fail_all("it is stopping")
        self._loop.call_later(1, setattr, self, "force_exit", True)  # for clients that do not read


def _raise_descriptor_limit() -> int:
    """The soft limit is often 1,024, for the sake of `select`, which nothing here uses."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        return hard
    return soft


def _return_large_blocks() -> None:
    """Left alone, glibc raises these thresholds, and each thread's arena keeps up to 64 MiB that is free."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        mallopt(_M_TRIM_THRESHOLD, 2 << 20)
