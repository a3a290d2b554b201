"""HTTP below the routes: a limit on bodies, and responses that stop their work when the client leaves."""

import asyncio
import json
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

T = TypeVar("T")
LARGEST_BODY, LARGEST_TENSOR_BODY = 16 << 20, 64 << 20
CLIENT_LEFT = 499  # as nginx has it


def encode(content: Any) -> bytes:
    """ASCII, because some clients split lines at U+2028 and the like."""
    return json.dumps(content, separators=(",", ":")).encode()


def event(content: Any) -> bytes:
    return b"data: " + encode(content) + b"\n\n"


class Reply(Response):
    """Holds the status back until the body's first part, so that an early failure gets its own."""

    def __init__(self, parts: AsyncGenerator[bytes], *, stream: bool) -> None:
        self._parts = parts
        self.background = None
        kind = b"text/event-stream" if stream else b"application/json"
        self.raw_headers = [
            (b"content-type", kind),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _race(self._send(send), receive)

    async def _send(self, send: Send) -> None:
        async with aclosing(self._parts) as parts:
            first = await anext(parts)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for part in parts:
                await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})


async def unless_gone(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """For a route that has read its body."""
    if results := await _race(work, receive):
        return results[0]
    raise HTTPException(CLIENT_LEFT, "The client has left.")


async def _race(work: Coroutine[Any, Any, T], receive: Receive) -> list[T]:
    """Its result, or none if the client leaves first."""
    working, departure = asyncio.create_task(work), asyncio.create_task(_until_gone(receive))
    try:
        await asyncio.wait([working, departure], return_when=asyncio.FIRST_COMPLETED)
        return [working.result()] if working.done() else []
    finally:
        working.cancel()
        departure.cancel()


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def is_inference(scope: Scope) -> bool:
    """Whether it is for the Open Inference Protocol."""
    return bool(scope["path"].startswith("/v2"))


class BodyLimit:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received, limit = 0, LARGEST_TENSOR_BODY if is_inference(scope) else LARGEST_BODY
        declared = int(dict(scope["headers"]).get(b"content-length", 0))

        async def counted() -> Message:
            nonlocal received
            if declared <= limit:
                message = await receive()
                received += len(message.get("body", b""))
                if received <= limit:
                    return message
            raise HTTPException(413, f"The body is larger than {limit >> 20} MiB.")

        await self._app(scope, counted, send)
