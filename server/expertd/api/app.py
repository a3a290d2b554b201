"""The routes."""

import asyncio
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.responses import Response
from starlette.types import ASGIApp

from expertd.api import chat, completions
from expertd.api.envelope import reply
from expertd.api.errors import handle_errors
from expertd.api.layers import layer_routes
from expertd.api.records import Recorder
from expertd.api.router_client import RouterClient
from expertd.api.schema import ChatBody, CompletionBody
from expertd.api.status import served_model, status_routes
from expertd.api.transport import BodyLimit


def create_app(router: RouterClient, *, expert_metrics: bool) -> ASGIApp:
    app = FastAPI(title="expertd", version=version("expertd"), redoc_url=None)
    handle_errors(app)
    app.add_middleware(BodyLimit)
    app.include_router(status_routes(router, expert_metrics=expert_metrics))
    app.include_router(layer_routes(router))

    # Prompts are tokenised on a thread, so that a long one stalls no stream.
    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        job, dialect = await asyncio.to_thread(chat.prepare, body, served_model(router, body.model))
        return reply(job, router, dialect)

    @app.post("/v1/completions")
    async def text_completions(body: CompletionBody) -> Response:
        job, dialect = await asyncio.to_thread(completions.prepare, body, served_model(router, body.model))
        return reply(job, router, dialect)

    return Recorder(app)  # outermost, so that it also sees the answer to an unexpected failure
