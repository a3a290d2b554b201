"""/v2: single layers, by the Open Inference Protocol. A layer's name may have slashes."""

import asyncio
from importlib.metadata import version

from fastapi import APIRouter, Request
from fastapi.responses import Response

from expertd.api.http.errors import ApiError
from expertd.api.http.transport import cancel_on_disconnect
from expertd.api.router_client import RouterClient
from expertd.api.routes import oip
from expertd.api.routes.oip import Json
from expertd_protos import layers_pb2


def layer_routes(router: RouterClient) -> APIRouter:
    routes = APIRouter(prefix="/v2")

    def find(path: str) -> layers_pb2.Layer:
        layers = router.model().layers
        name = path.removesuffix("/versions/1")
        if found := next((layer for layer in layers if layer.name == name), None):
            return found
        listed = ", ".join(layer.name for layer in layers[:3]) + (", ..." if len(layers) > 3 else "")
        raise ApiError(404, f"There is no layer {name!r}; this server has {listed}.")

    @routes.get("")
    async def server() -> Json:
        return {"name": "expertd", "version": version("expertd"), "extensions": ["binary_tensor_data"]}

    @routes.get("/health/live")
    async def live() -> Json:
        return {"live": True}

    @routes.get("/health/ready")
    async def ready() -> Json:
        await router.require_ready()
        return {"ready": True}

    @routes.get("/models")
    async def layers() -> Json:
        return {"models": list(map(oip.describe, router.model().layers))}

    @routes.get("/models/{name:path}/ready")
    async def layer_ready(name: str) -> Json:
        return {"name": find(name).name} | await ready()

    @routes.get("/models/{name:path}")
    async def metadata(name: str) -> Json:
        return oip.describe(find(name))

    @routes.post("/models/{name:path}/infer")
    async def infer(name: str, request: Request) -> Response:
        framing = request.headers.get(oip.HEADER_LENGTH), request.headers.get("Content-Encoding")
        parsed = await asyncio.to_thread(oip.parse, find(name).name, await request.body(), *framing)
        reply = await cancel_on_disconnect(router.infer(parsed.request), request.receive)
        head, data = await asyncio.to_thread(oip.answer, parsed, reply.output)
        if parsed.binary:
            headers = {oip.HEADER_LENGTH: str(len(head))}
            return Response(head + data, headers=headers, media_type="application/octet-stream")
        return Response(head, media_type="application/json")

    return routes
