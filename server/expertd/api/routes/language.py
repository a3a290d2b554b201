"""The routes of a language model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from fastapi import APIRouter

from expertd.api.generation.job import Job
from expertd.api.generation.request import GenerationRequest
from expertd.api.http.bodies import BodyRoute
from expertd.api.http.replies import JsonReply, PartsReply, Reply, SseReply, Writer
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


def language_routes(router: RouterClient) -> APIRouter:
    routes, recent = APIRouter(route_class=BodyRoute), RecentItems()

    def generate(body: B, writer: Callable[[B, Job], Writer]) -> Reply:
        served = router.served(body.model)
        request = body.request(served)
        request = replace(request, prompts=[prompt.packed() for prompt in request.prompts])
        job = Job(request, served, router)
        return (SseReply if body.stream else JsonReply)(job, writer(body, job))

    @routes.post("/v1/chat/completions")
    def chat_completions(body: ChatBody) -> Reply:
        """OpenAI's chat completions, streamed or not."""
        return generate(body, ChatWriter)

    @routes.post("/v1/completions")
    def text_completions(body: completions.CompletionBody) -> Reply:
        """OpenAI's text completions, from strings or token ids."""
        return generate(body, completions.CompletionWriter)

    @routes.post("/v1/responses")
    def create_response(body: ResponsesBody) -> Reply:
        """OpenAI's Responses. Each request brings its whole conversation."""
        body.resolve_references(recent)
        return generate(body, partial(ResponseWriter, recent=recent))

    @routes.post("/v1/messages")
    def create_message(body: MessagesBody) -> Reply:
        """Anthropic's Messages."""
        return generate(body, messages.MessageWriter)

    @routes.post("/v1/messages/count_tokens")
    def count_tokens(body: MessagesBody) -> Reply:
        """Counts the prompt's tokens, and generates nothing."""
        return PartsReply.of_json(
            {"input_tokens": len(body.conversation().tokens(router.served(body.model)))}
        )

    @routes.post("/tokenize")
    def tokenize(body: tokens.TokenizeBody) -> Reply:
        """The token ids of a text or a chat."""
        return PartsReply.of_json(body.answer(router.served(body.model)))

    @routes.post("/detokenize")
    def detokenize(body: tokens.DetokenizeBody) -> Reply:
        """The text of token ids."""
        return PartsReply.of_json(body.answer(router.served(body.model)))

    return routes
