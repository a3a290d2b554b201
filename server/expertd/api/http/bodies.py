"""Reads bodies within the budgets, and parses them on a thread, so that a large one stalls no stream."""

import asyncio
import contextvars
import json
import re
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, get_type_hints

from fastapi import Request
from fastapi.responses import Response
from fastapi.routing import APIRoute
from pydantic import ValidationError

from expertd.api.http.byte_budget import ByteBudget
from expertd.api.http.errors import ApiError, invalid
from expertd.api.http.guards import share_of
from expertd.api.http.json_limits import check_structure
from expertd.api.http.replies import Reply
from expertd.api.http.transport import MAX_BODY
from expertd.api.http.unknown_fields import UnknownFields
from expertd.api.protocols.fields import Body

T = TypeVar("T")
_NO_OBJECT = "The body must be a JSON object, sent with Content-Type: application/json."
_THREADS = ThreadPoolExecutor(32, "bodies")  # a separate pool, since a schema check may block
_JSON_TYPE = re.compile(r"(?i)application/([\w.-]+\+)?json\s*(;|$)")
_FREE_BYTES = 16 << 10  # read before anything is reserved, so that a mere Content-Length holds nothing
_HELD_PER_BYTE = 2
_PARSING_PER_BYTE = 256  # a tokenizer's cost, which is the highest


class BodyRoute(APIRoute):
    """A route whose endpoint is a plain function of `body`. Parsing and the endpoint run on a thread."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        endpoint: Callable[[Body], Reply] = self.endpoint
        kind = get_type_hints(endpoint)["body"]

        def prepare(content: bytearray, unknown: UnknownFields) -> tuple[Reply, int]:
            body = _parse(kind, content)
            unknown.check(body)
            memory = body.check_size()
            reply = endpoint(body)
            return reply, 2 * memory + reply.memory  # a chat is also kept as its rendered prompt

        async def handle(request: Request) -> Response:
            content = await read_body(request, MAX_BODY, lambda size: _HELD_PER_BYTE * size)
            # A web page can send the other types without a CORS preflight.
            if not _JSON_TYPE.match(request.headers.get("content-type", "")):
                raise ApiError(400, _NO_OBJECT, reason="wrong_content_type")
            unknown: UnknownFields = request.app.state.unknown_fields
            cost = _PARSING_PER_BYTE * len(content)
            reply, memory = await parse_on_thread(request, content, cost, lambda: prepare(content, unknown))
            share_of(request.scope).resize(memory)
            return reply

        return handle


async def read_body(request: Request, limit: int, cost: Callable[[int], int]) -> bytearray:
    """Waits until the request's share can be `cost` of the body's size, and only then reads the bulk."""
    share, content = share_of(request.scope), bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > _FREE_BYTES and not share.size:
            declared = None if "transfer-encoding" in request.headers else request.headers["content-length"]
            await share.acquire(cost(int(declared or limit)))
    if share.size:
        share.resize(cost(len(content)))
    else:
        await share.acquire(cost(len(content)))
    return content


async def parse_on_thread(request: Request, content: bytearray, cost: int, parse: Callable[[], T]) -> T:
    """Waits for `cost` bytes of the budget for parsing. Its holders never wait for a client or a router.

    `content` is emptied afterwards.
    """

    def attempt() -> T | ApiError:
        try:
            return parse()
        except ApiError as error:  # its traceback would keep all that was built, until a full collection
            error.__cause__ = error.__context__ = None
            return error.with_traceback(None)

    parsing: ByteBudget = request.app.state.parsing
    with parsing.share() as share:
        await share.acquire(cost)
        in_context = contextvars.copy_context().run
        result = await asyncio.get_running_loop().run_in_executor(_THREADS, in_context, attempt)
    content.clear()
    if isinstance(result, ApiError):
        raise result
    return result


def _parse(kind: type[Body], content: bytearray) -> Body:
    given = _loads(content)
    if not isinstance(given, dict):
        raise ApiError(400, _NO_OBJECT, reason="not_an_object")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise _first_error(error) from None


def _loads(content: bytearray) -> Any:
    """Empties `content`, so that the bytes, the text and the values are never all there at once."""
    check_structure(content)
    try:
        text = content.decode("utf-8-sig")
        content.clear()
        return json.loads(text)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", reason="not_json") from None


def _first_error(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:201]
    return invalid(param or "body", first["msg"].removeprefix("Value error, "), reason=first["type"])
