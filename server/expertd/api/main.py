"""`expertd api`: serves HTTP, and gRPC if asked, at once, with 503 until a router is ready."""

import asyncio
import logging
import socket

import uvloop
from starlette.types import ASGIApp

from expertd.api.gateway.inference_service import GatewayServer
from expertd.api.generation.chat_template import read_template
from expertd.api.generation.tokenizer import import_transformers
from expertd.api.http.app import create_app
from expertd.api.http.http_server import HttpServer
from expertd.api.router_client import Overrides, RouterClient
from expertd.config.commands import ApiConfig
from expertd.rpc.auth import ClusterAuth
from expertd.runtime.addresses import Address
from expertd.runtime.process import DRAIN_SECONDS, announce_answering

log = logging.getLogger("expertd.api")


class _HttpAndGrpcServer(HttpServer):
    """The two start together, and drain together."""

    def __init__(self, app: ASGIApp, router: RouterClient, gateway: GatewayServer) -> None:
        super().__init__(app, router)
        self._gateway = gateway

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._gateway.grpc.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(self._gateway.grpc.stop(DRAIN_SECONDS + 1))
        await super().shutdown(sockets)
        while not draining.done() and not self.force_exit:
            await asyncio.wait([draining], timeout=0.1)
        await self._gateway.grpc.stop(None)


def main(listener: socket.socket, config: ApiConfig) -> None:
    template = read_template(config.chat_template) if config.chat_template else None
    overrides = Overrides(list(dict.fromkeys(config.served_model_name)), template)
    ClusterAuth.of(config).channel_credentials()  # so that a bad file shows at once
    log.info("listening on http://%s", Address(*listener.getsockname()[:2]))
    uvloop.run(_serve(listener, config, overrides))


async def _serve(listener: socket.socket, config: ApiConfig, overrides: Overrides) -> None:
    router = RouterClient(config.router, ClusterAuth.of(config), config.failover_wait, overrides)
    app = create_app(router, config)
    if config.grpc_port is None:
        server = HttpServer(app, router)
    else:
        gateway = GatewayServer(app, Address(config.host, config.grpc_port), config)
        # `serve` shows only warnings, and nobody else knows a port that was picked here.
        level = logging.INFO if config.grpc_port else logging.WARNING
        log.log(level, "listening for gRPC on %s", gateway.address)
        server = _HttpAndGrpcServer(app, router, gateway)

    async def connect() -> None:
        await asyncio.to_thread(import_transformers)  # takes seconds, so not after the router has started
        announce_answering()
        await router.stay_connected()

    connection = asyncio.create_task(connect())
    connection.add_done_callback(lambda _: server.stop())
    await server.serve([listener])
    if connection.done():
        connection.result()
