"""The routes of a language model."""

from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from fastapi import APIRouter
from fastapi.responses import Response

from expertd.api.generation.job import Job
from expertd.api.generation.request import GenerationRequest
from expertd.api.http.bodies import BodyRoute
from expertd.api.http.queue import Queue
from expertd.api.http.replies import JsonReply, SseReply, Writer
from expertd.api.http.transport import Json, encode
from expertd.api.protocols import completions, messages, tokens
from expertd.api.protocols.chat_body import ChatBody
from expertd.api.protocols.chat_completions import ChatWriter
from expertd.api.protocols.messages_body import MessagesBody
from expertd.api.protocols.responses.recent_items import RecentItems
from expertd.api.protocols.responses.response_writer import ResponseWriter
from expertd.api.protocols.responses.responses_body import ResponsesBody
from expertd.api.router_client import RouterClient, ServedModel


class Generating(Protocol):
    model: str | None
    stream: bool

    def request(self, served: ServedModel) -> GenerationRequest: ...


B = TypeVar("B", bound=Generating)


def language_routes(router: RouterClient, queue: Queue) -> APIRouter:
    routes, recent = APIRouter(route_class=BodyRoute), RecentItems()

    def generate(body: B, writer: Callable[[B, Job], Writer]) -> Response:
        served = router.served(body.model)
        job = Job(body.request(served), served, router, queue)
        return (SseReply if body.stream else JsonReply)(job, writer(body, job))

    @routes.post("/v1/chat/completions")
    def chat_completions(body: ChatBody) -> Response:
        return generate(body, ChatWriter)

    @routes.post("/v1/completions")
    def text_completions(body: completions.CompletionBody) -> Response:
        return generate(body, completions.CompletionWriter)

    @routes.post("/v1/responses")
    def create_response(body: ResponsesBody) -> Response:
        body.resolve_references(recent)
        return generate(body, partial(ResponseWriter, recent=recent))

    @routes.post("/v1/messages")
    def create_message(body: MessagesBody) -> Response:
        return generate(body, messages.MessageWriter)

    @routes.post("/v1/messages/count_tokens")
    def count_tokens(body: MessagesBody) -> Response:
        return _json({"input_tokens": len(body.conversation().tokens(router.served(body.model)))})

    @routes.post("/tokenize")
    def tokenize(body: tokens.TokenizeBody) -> Response:
        return _json(body.answer(router.served(body.model)))

    @routes.post("/detokenize")
    def detokenize(body: tokens.DetokenizeBody) -> Response:
        return _json(body.answer(router.served(body.model)))

    return routes


def _json(content: Json) -> Response:
    return Response(encode(content), media_type="application/json")
