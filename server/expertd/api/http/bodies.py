"""Reads JSON bodies, on a thread, so that a large one stalls no stream."""

import asyncio
import contextvars
import json
import re
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_type_hints

import numpy as np
from fastapi import Request
from fastapi.responses import Response
from fastapi.routing import APIRoute
from pydantic import ValidationError

from expertd.api.http.errors import ApiError, invalid
from expertd.api.http.unknown_fields import UnknownFields
from expertd.api.protocols.fields import Body

_MAX_DEPTH, _MAX_CONTAINERS = 64, 1 << 18
_NO_OBJECT = "The body must be a JSON object, sent with Content-Type: application/json."
_THREADS = ThreadPoolExecutor(32, "bodies")  # a separate pool, since a schema check may block
_JSON_TYPE = re.compile(r"(?i)application/([\w.-]+\+)?json\s*(;|$)")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


class BodyRoute(APIRoute):
    """A route whose endpoint is a plain function of `body`. Parsing and the endpoint run on a thread."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        endpoint: Callable[[Body], Response] = self.endpoint
        kind = get_type_hints(endpoint)["body"]

        async def handle(request: Request) -> Response:
            content = await request.body()
            if not _JSON_TYPE.match(request.headers.get("content-type", "")):
                raise ApiError(
                    400, _NO_OBJECT
                )  # a web page can send the other types without a CORS preflight
            unknown: UnknownFields = request.app.state.unknown_fields
            loop, in_context = asyncio.get_running_loop(), contextvars.copy_context().run
            return await loop.run_in_executor(
                _THREADS, lambda: in_context(lambda: endpoint(_parse(kind, content, unknown)))
            )

        return handle


def _parse(kind: type[Body], content: bytes, unknown: UnknownFields) -> Body:
    _check_structure(content)
    try:
        given = json.loads(content.decode("utf-8-sig"))
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    if not isinstance(given, dict):
        raise ApiError(400, _NO_OBJECT)
    try:
        body = kind.model_validate(given)
    except ValidationError as error:
        raise _first_error(error) from None
    unknown.check(body)
    return body


def _check_structure(content: bytes) -> None:
    """Limits the depth and the number of containers before the JSON parser sees the body."""
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    if len(brackets) > 2 * _MAX_CONTAINERS:
        raise ApiError(400, f"The body has more than {_MAX_CONTAINERS:,} arrays and objects.")
    if np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0) > _MAX_DEPTH:
        raise ApiError(400, f"The body's JSON is nested more than {_MAX_DEPTH} deep.")


def _first_error(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:201]
    return invalid(param or "body", first["msg"].removeprefix("Value error, "))
