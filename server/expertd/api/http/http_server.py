"""uvicorn's server, with this project's settings and its way of stopping."""

import asyncio
import contextlib
import signal
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from expertd.api.router_client import RouterClient
from expertd.runtime.process import DRAIN_SECONDS


class HttpServer(uvicorn.Server):
    """SIGTERM lets open requests finish. Ctrl-C, or a second signal, ends them with an error."""

    def __init__(self, app: ASGIApp, router: RouterClient) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            http="h11",  # httptools drops the body of a request that offers an upgrade, as Java's client does
            timeout_keep_alive=75,  # longer than clients and proxies keep an idle connection
        )
        super().__init__(config)
        self._router, self._loop = router, asyncio.get_running_loop()
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self.should_exit = True
        self._loop.call_soon_threadsafe(self._stopping.set)

    async def main_loop(self) -> None:
        """It renews the Date header each second. uvicorn's own wakes ten times as often."""
        while not await self.on_tick(0):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), 1)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        grace = 0 if sig == signal.SIGINT or self.should_exit else DRAIN_SECONDS
        self._loop.call_soon_threadsafe(self._loop.call_later, grace, self._end_requests)
        self.stop()

    def _end_requests(self) -> None:
        self._router.fail_all("it is stopping")
        self._loop.call_later(1, setattr, self, "force_exit", True)  # for clients that do not read
