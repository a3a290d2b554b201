"""Admission middleware: checks the API key, the queue limit and the body's size."""

import asyncio
import contextlib
import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from expertd.api.http.errors import ApiError
from expertd.api.http.queue import Queue
from expertd.api.http.transport import MAX_BODY, MAX_TENSOR_BODY, is_oip
from expertd.api.routes.page import is_page

_BODY_TIMEOUT = 30  # seconds without a byte of an unfinished body
_PUBLIC = frozenset({"/health", "/health/live", "/v2/health/live", "/v2/health/ready", "/metrics"})


class Guards:
    def __init__(self, app: ASGIApp, key: str | None, queue: Queue) -> None:
        self._app = app
        self._key = _digest(key) if key else None
        self._queue = queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.ExitStack() as held:
            try:
                self._authorise(scope)
                if scope.get("method") == "POST":
                    held.enter_context(self._queue.enter())
            except ApiError as error:
                await error.response(scope["path"])(scope, receive, send)
            else:
                await self._app(scope, _limited(scope, receive), send)

    def _authorise(self, scope: Scope) -> None:
        if self._key is None or scope["path"] in _PUBLIC or is_page(scope["path"]):
            return
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not sum(hmac.compare_digest(_digest(key), self._key) for key in offered):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")


def _digest(key: str) -> bytes:
    """Keys are compared as digests, so that timing does not reveal even their length."""
    return hashlib.sha256(key.encode()).digest()


def _limited(scope: Scope, receive: Receive) -> Receive:
    received = 0
    limit = MAX_TENSOR_BODY if is_oip(scope["path"]) else MAX_BODY
    unfinished = True
    declared = int(dict(scope["headers"]).get(b"content-length", 0))

    async def counted() -> Message:
        nonlocal received, unfinished
        if declared <= limit:
            try:
                async with asyncio.timeout(_BODY_TIMEOUT if unfinished else None):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"The body stopped arriving for {_BODY_TIMEOUT} s.") from None
            unfinished = message.get("more_body", False)
            received += len(message.get("body", b""))
            if received <= limit:
                return message
        raise HTTPException(413, f"The body is larger than {limit >> 20} MiB.")

    return counted
