"""The routes that describe the server."""

import asyncio
import contextlib
import time
from typing import Any

from fastapi import APIRouter
from fastapi.responses import Response
from google.protobuf.message import Message
from prometheus_client import CONTENT_TYPE_LATEST

from expertd.api.errors import ApiError, unavailable
from expertd.api.metrics import render
from expertd.api.router_client import RouterClient, Served
from expertd.api.transport import encode
from expertd_protos import router_pb2

Json = dict[str, Any]


def served_model(router: RouterClient, name: str | None) -> Served:
    """A request may leave the model out."""
    served = router.served()
    if name and name != served.model.name:
        message = f"The model {name!r} does not exist; this server has {served.model.name!r}."
        raise ApiError(404, message, "model", "model_not_found")
    return served


def status_routes(router: RouterClient) -> APIRouter:
    routes, started = APIRouter(), int(time.time())

    @routes.get("/health")
    async def health() -> Json:
        """200 only while a request can be served."""
        cluster = await router.cluster(refresh=False)
        if not cluster.ready:
            raise unavailable(cluster.detail)
        return {"status": "ok"}

    @routes.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model("")]}

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        found = served_model(router, name).model
        card = {"id": found.name, "object": "model", "created": started, "owned_by": "expertd"}
        return card | {"max_model_len": found.max_model_len}

    @routes.get("/v1/cluster")
    async def cluster() -> Json:
        state = await router.cluster(refresh=True)
        workers = [_flat(worker) for worker in state.workers]
        return {
            "ready": state.ready,
            "detail": state.detail,
            "routers": [_flat(state.router)],
            "workers": workers,
        }

    @routes.get("/v1/experts")
    async def experts() -> Response:
        census = await router.census()
        body = await asyncio.to_thread(lambda: encode({"experts": list(map(_flat, census.experts))}))
        return Response(body, media_type="application/json")

    @routes.get("/metrics")
    async def metrics() -> Response:
        state = router_pb2.Cluster()
        with contextlib.suppress(ApiError):
            state = await router.cluster(refresh=True)
        return Response(render(state), media_type=CONTENT_TYPE_LATEST)

    return routes


def _flat(message: Message) -> Json:
    """Every field, those of nested messages among them. Protobuf's own JSON would quote 64-bit numbers."""
    fields: Json = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if isinstance(value, Message):
            fields |= _flat(value)
        else:
            fields[field.name] = list(value) if field.is_repeated else value
    return fields
