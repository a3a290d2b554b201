"""`expertd api`: serves HTTP at once, with 503 until a router is ready."""

import asyncio
import logging
import socket

import uvloop

from expertd.api.generation.chat_template import read_template
from expertd.api.generation.tokenizer import import_transformers
from expertd.api.http.app import create_app
from expertd.api.http.http_server import HttpServer
from expertd.api.router_client import Overrides, RouterClient
from expertd.config.commands import ApiConfig
from expertd.rpc.auth import ClusterAuth
from expertd.runtime.addresses import Address

log = logging.getLogger("expertd.api")


def main(listener: socket.socket, config: ApiConfig) -> None:
    template = read_template(config.chat_template) if config.chat_template else None
    overrides = Overrides(list(dict.fromkeys(config.served_model_name)), template)
    ClusterAuth.of(config).channel_credentials()  # so that a bad file shows at once
    log.info("listening on http://%s", Address(*listener.getsockname()[:2]))
    uvloop.run(_serve(listener, config, overrides))


async def _serve(listener: socket.socket, config: ApiConfig, overrides: Overrides) -> None:
    router = RouterClient(config.router, ClusterAuth.of(config), config.failover_wait, overrides)
    server = HttpServer(create_app(router, config), router)

    async def connect() -> None:
        await asyncio.to_thread(import_transformers)  # takes seconds, so not after the router has started
        await router.stay_connected()

    connection = asyncio.create_task(connect())
    connection.add_done_callback(lambda _: server.stop())
    await server.serve([listener])
    if connection.done():
        connection.result()
