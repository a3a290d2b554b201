"""/v2: single layers, by the Open Inference Protocol. A layer's name may have slashes."""

import asyncio
from functools import partial
from importlib.metadata import version

from fastapi import APIRouter, Request
from fastapi.responses import Response

from expertd.api.http.bodies import parse_on_thread, read_body
from expertd.api.http.errors import ApiError
from expertd.api.http.guards import share_of
from expertd.api.http.replies import PartsReply
from expertd.api.http.transport import MAX_TENSOR_BODY, Json, cancel_on_disconnect
from expertd.api.router_client import RouterClient
from expertd.api.routes import oip
from expertd_protos import layers_pb2

_HELD_PER_BYTE = 4  # the input and the output, each as a message and on the wire
_PARSING_PER_BYTE = 16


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
        """Runs one layer, by the Open Inference Protocol. Tensors are JSON or binary."""
        layer, share = find(name).name, share_of(request.scope)
        length, encoding = request.headers.get(oip.HEADER_LENGTH), request.headers.get("Content-Encoding")
        content = await read_body(
            request, MAX_TENSOR_BODY, lambda size: _HELD_PER_BYTE * oip.largest_inflation(size, encoding)
        )
        cost = _PARSING_PER_BYTE * oip.largest_inflation(len(content), encoding)
        parse = partial(oip.parse, layer, content, length, encoding)
        parsed = await parse_on_thread(request, content, cost, parse)
        share.resize(_HELD_PER_BYTE * parsed.size, force=True)
        message = parsed.request.SerializeToString()
        parsed = parsed._replace(request=layers_pb2.InferRequest(layer=layer))  # which frees the inputs
        reply = await cancel_on_disconnect(router.infer(message), request.receive)
        del message
        return PartsReply(*await asyncio.to_thread(oip.answer, parsed, reply.output))

    return routes
