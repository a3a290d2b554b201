"""A job's answer, whole or as server-sent events. Either stops the job when the client leaves."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Protocol

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from expertd.api.generation.choice import Delta
from expertd.api.generation.job import Job
from expertd.api.http import records
from expertd.api.http.errors import ApiError
from expertd.api.http.transport import Json, encode, race

_KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Writer(Protocol):
    """One answer in one protocol."""

    def whole(self, choices: list[Delta]) -> Json: ...

    def events(self, delta: Delta) -> bytes: ...

    def ending(self) -> bytes: ...

    def failure(self, error: ApiError) -> bytes:
        """Ends a stream that already has its status."""


class _Reply(Response):
    def __init__(self, job: Job, writer: Writer) -> None:
        self._job, self._writer, self.background = job, writer, None


class Whole(_Reply):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if finished := await race(self._job.whole(), receive):
            body = await asyncio.to_thread(lambda: encode(self._writer.whole(finished[0])))
            await Response(body, media_type="application/json")(scope, receive, send)


class Streamed(_Reply):
    """Holds the status back until there is something to send, so that an early failure gets its own."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await race(self._stream(_Line(send)), receive)

    async def _stream(self, line: "_Line") -> None:
        keeping = asyncio.create_task(line.keep_alive())
        try:
            await _forward(self._job.run(), self._writer.events, line)
            last = self._writer.ending()
        except ApiError as error:
            if not line.started:
                raise
            records.current.get().failure = error.status
            last = self._writer.failure(error)
        finally:
            keeping.cancel()
        await line.write(last, more=False)


async def _forward(deltas: AsyncGenerator[Delta], events: Callable[[Delta], bytes], line: "_Line") -> None:
    async with aclosing(deltas):
        async for delta in deltas:
            if part := events(delta):
                await line.write(part)


class _Line:
    def __init__(self, send: Send) -> None:
        self.started = False
        self._send, self._turn, self._written = send, asyncio.Lock(), time.monotonic()

    async def write(self, part: bytes, *, more: bool = True) -> None:
        async with self._turn:
            if not self.started:
                await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self.started = True
            await self._send({"type": "http.response.body", "body": part, "more_body": more})
            self._written = time.monotonic()

    async def keep_alive(self) -> None:
        while True:
            if (wait := self._written + _KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await self.write(b": keep-alive\n\n")
