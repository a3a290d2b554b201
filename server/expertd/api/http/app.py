"""The routes, and what stands in front of them."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from expertd.api.http import records
from expertd.api.http.byte_budget import ByteBudget
from expertd.api.http.errors import ApiError, unexpected
from expertd.api.http.guards import Guards
from expertd.api.http.queue import Queue
from expertd.api.http.records import Recorder
from expertd.api.http.transport import CLIENT_LEFT
from expertd.api.http.unknown_fields import UnknownFields
from expertd.api.router_client import RouterClient
from expertd.api.routes.language import language_routes
from expertd.api.routes.layers import layer_routes
from expertd.api.routes.page import page_routes
from expertd.api.routes.reference import reference_routes
from expertd.api.routes.server_info import status_routes
from expertd.config.groups import HttpConfig

# Open requests may hold so many bytes for each place in the queue, and at least those of 1,024 places.
_BYTES_PER_PLACE = 128 << 10
_ANSWER_BYTES_PER_PLACE = 1 << 20  # for answers that are sent in one piece, and so cannot pause
_PARSING_BYTES, _QUICK_PARSE_BYTES = 128 << 20, 16 << 20
_WAIT_SECONDS, _MAX_WAITING = 60, 128  # for requests whose bodies have no room yet
_ABSENT = dict.fromkeys(
    ("/v1/embeddings", "/embeddings", "/v1/rerank"),
    "This server only generates text. Embeddings and ranking need another kind of model, and its own server.",
)


def create_app(router: RouterClient, config: HttpConfig) -> ASGIApp:
    routes = FastAPI(title="expertd", version=version("expertd"), docs_url=None, redoc_url=None)
    places = max(config.max_queue, 1024)
    routes.state.parsing = ByteBudget(_PARSING_BYTES, small=_QUICK_PARSE_BYTES)
    routes.state.answers = ByteBudget(places * _ANSWER_BYTES_PER_PLACE)
    routes.state.unknown_fields = UnknownFields(strict=config.strict_requests)
    queue = Queue(config.max_queue)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        routes.add_exception_handler(kind, _respond)
    routes.include_router(language_routes(router))
    routes.include_router(status_routes(router, expert_metrics=config.expert_metrics))
    routes.include_router(layer_routes(router))
    routes.include_router(page_routes())
    routes.include_router(reference_routes(routes.openapi))

    budget = ByteBudget(places * _BYTES_PER_PLACE, timeout=_WAIT_SECONDS, max_waiting=_MAX_WAITING)
    app: ASGIApp = Guards(routes, config.api_key, config.cors_origin, queue, budget)
    if config.cors_origin:  # in front of the key, since a browser's preflight has none
        exposed = ["Retry-After", "X-Request-Id", "X-Ignored-Fields"]
        app = CORSMiddleware(app, config.cors_origin, ["GET", "POST"], ["*"], expose_headers=exposed)
    return Recorder(app)  # outermost, so that it also sees the answer to an unexpected failure


async def _respond(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException):
        refusal = ApiError(error.status_code, _ABSENT.get(path, error.detail))
    else:
        refusal = error if isinstance(error, ApiError) else unexpected()
    records.note_refusal(refusal)
    response = refusal.response(path)
    response.headers.update(getattr(error, "headers", None) or {})
    return response
