"""The routes that describe the server."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from fastapi import APIRouter
from fastapi.responses import Response
from google.protobuf.message import Message
from prometheus_client import CONTENT_TYPE_LATEST

from expertd.api.http.errors import ApiError
from expertd.api.http.transport import Json, encode
from expertd.api.metrics import render
from expertd.api.router_client import RouterClient
from expertd.runtime.addresses import Address
from expertd_protos import router_pb2


def status_routes(router: RouterClient, *, expert_metrics: bool) -> APIRouter:
    routes = APIRouter()
    started = int(time.time())

    @routes.get("/health")
    async def health() -> Json:
        """200 only while a request can be served."""
        await router.require_ready()
        return {"status": "ok"}

    @routes.get("/health/live")
    async def live() -> Json:
        """200 for as long as this process answers."""
        return {"status": "ok"}

    @routes.get("/v1/models")
    async def models() -> Json:
        names = router.served(None).names if router.model().vocab_size else []
        return {"object": "list", "data": [await model(name) for name in names]}

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        served = router.served(name)
        card = {"id": name or served.name, "object": "model", "created": started, "owned_by": "expertd"}
        return card | {"max_model_len": served.model.max_model_len}

    @routes.get("/v1/cluster")
    async def cluster() -> Json:
        state, served = _merged(await router.clusters(refresh=True)), router.model()
        return state | {"precision": served.precision or served.identity.precision}  # a released router's

    @routes.get("/v1/experts")
    async def experts() -> Response:
        census = await router.census()
        body = await asyncio.to_thread(lambda: encode({"experts": list(map(_flat, census.experts))}))
        return Response(body, media_type="application/json")

    @routes.get("/metrics")
    async def metrics() -> Response:
        state, census = _merged({}), router_pb2.Census()
        with contextlib.suppress(ApiError):
            state = await cluster()
            if expert_metrics:
                census = await router.census()
        body = await asyncio.to_thread(render, state, map(_flat, census.experts))
        return Response(body, media_type=CONTENT_TYPE_LATEST)

    return routes


def _merged(clusters: Mapping[Address, router_pb2.Cluster]) -> Json:
    """A worker is listed once, as its oldest router sees it, with every router's round trips."""
    states = sorted(clusters.items(), key=lambda entry: entry[1].router.id)
    workers: dict[str, Json] = {}
    for worker in (worker for _, state in states for worker in state.workers):
        known = workers.setdefault(worker.id, _flat(worker) | {"round_trips": 0, "round_trip_seconds": 0.0})
        known["round_trips"] += worker.round_trips
        known["round_trip_seconds"] += worker.round_trip_seconds
    ready = any(state.ready for _, state in states)
    return {
        "ready": ready,
        "detail": "" if ready else "; ".join(state.detail for _, state in states),
        "routers": [
            _flat(state.router) | {"address": str(address), "ready": state.ready} for address, state in states
        ],
        "workers": list(workers.values()),
    }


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
