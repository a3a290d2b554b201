"""`expertd api`: serves HTTP at once, with 503 until its router is ready."""

import asyncio
import logging
import socket

import uvicorn
import uvloop

from expertd.addresses import Address
from expertd.api.app import create_app
from expertd.api.router_client import RouterClient
from expertd.api.tokenizer import import_transformers

log = logging.getLogger("expertd.api")
_SHUTDOWN_SECONDS = 2


def main(listener: socket.socket, router: Address) -> None:
    log.info("listening on http://%s", Address(*listener.getsockname()[:2]))
    uvloop.run(_serve(listener, router))


async def _serve(listener: socket.socket, address: Address) -> None:
    router = RouterClient(address)
    config = uvicorn.Config(
        create_app(router),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        timeout_keep_alive=75,  # longer than clients and proxies keep an idle connection
    )

    async def connect() -> None:
        await asyncio.to_thread(import_transformers)  # takes seconds, so not after the router has started
        await router.stay_connected()

    connection = asyncio.create_task(connect())
    server = uvicorn.Server(config)
    connection.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listener])
    if connection.done():
        connection.result()
