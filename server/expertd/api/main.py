"""`expertd api`: serves HTTP at once, with 503 until a router is ready."""

import asyncio
import contextlib
import logging
import signal
import socket
from types import FrameType

import uvicorn
import uvloop

from expertd.api.generation.chat_template import read_template
from expertd.api.generation.tokenizer import import_transformers
from expertd.api.http.app import create_app
from expertd.api.router_client import Overrides, RouterClient
from expertd.config.commands import ApiConfig
from expertd.rpc.auth import ClusterAuth
from expertd.runtime.addresses import Address
from expertd.runtime.process import DRAIN_SECONDS

log = logging.getLogger("expertd.api")


class _Server(uvicorn.Server):
    """SIGTERM lets open requests finish. Ctrl-C, or a second signal, ends them with an error."""

    def __init__(self, config: uvicorn.Config, router: RouterClient) -> None:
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


def main(listener: socket.socket, config: ApiConfig) -> None:
    template = read_template(config.chat_template) if config.chat_template else None
    overrides = Overrides(list(dict.fromkeys(config.served_model_name)), template)
    ClusterAuth.of(config).channel_credentials()  # so that a bad file shows at once
    log.info("listening on http://%s", Address(*listener.getsockname()[:2]))
    uvloop.run(_serve(listener, config, overrides))


async def _serve(listener: socket.socket, config: ApiConfig, overrides: Overrides) -> None:
    router = RouterClient(config.router, ClusterAuth.of(config), config.failover_wait, overrides)
    settings = uvicorn.Config(
        create_app(router, config),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        http="h11",  # httptools drops the body of a request that offers an upgrade, as Java's client does
        timeout_keep_alive=75,  # longer than clients and proxies keep an idle connection
    )

    async def connect() -> None:
        await asyncio.to_thread(import_transformers)  # takes seconds, so not after the router has started
        await router.stay_connected()

    connection = asyncio.create_task(connect())
    server = _Server(settings, router)
    connection.add_done_callback(lambda _: server.stop())
    await server.serve([listener])
    if connection.done():
        connection.result()
