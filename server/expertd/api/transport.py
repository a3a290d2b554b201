"""HTTP below the routes: a limit on bodies, and responses that stop their work when the client leaves."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LARGEST_BODY = 16 << 20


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
        work, departure = asyncio.create_task(self._send(send)), asyncio.create_task(_until_gone(receive))
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            departure.cancel()

    async def _send(self, send: Send) -> None:
        async with aclosing(self._parts) as parts:
            first = await anext(parts)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for part in parts:
                await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class BodyLimit:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > _LARGEST_BODY:
                raise HTTPException(413, f"The body is larger than {_LARGEST_BODY >> 20} MiB.")
            return message

        await self._app(scope, counted, send)
