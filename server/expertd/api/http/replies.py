"""A job's response, as JSON or as server-sent events (SSE). A client's disconnect aborts the job."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Protocol

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from expertd.api.generation.job import Job
from expertd.api.generation.output_processor import Delta
from expertd.api.http import records
from expertd.api.http.errors import ApiError
from expertd.api.http.transport import Json, encode, run_until_disconnect

_KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Writer(Protocol):
    """Serialises one response in one protocol."""

    def response(self, choices: list[Delta]) -> Json: ...

    def events(self, delta: Delta) -> bytes: ...

    def ending(self) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def failure(self, error: ApiError) -> bytes:
        """Returns the error event for a stream whose status has already been sent."""


class _Reply(Response):
    def __init__(self, job: Job, writer: Writer) -> None:
        self._job, self._writer = job, writer
        self.background = None


class JsonReply(_Reply):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if finished := await run_until_disconnect(self._job.collect(), receive):
            body = await asyncio.to_thread(lambda: encode(self._writer.response(finished[0])))
            await Response(body, media_type="application/json")(scope, receive, send)


class SseReply(_Reply):
    """Holds the status back until there is something to send, so that an early failure gets its own."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await run_until_disconnect(self._stream(_SseStream(send)), receive)

    async def _stream(self, stream: "_SseStream") -> None:
        keep_alive = asyncio.create_task(stream.keep_alive(self._writer.keep_alive))
        try:
            await _forward(self._job.run(), self._writer.events, stream)
            last = self._writer.ending()
        except ApiError as error:
            if not stream.started:
                raise
            records.current.get().failure = error.status
            last = self._writer.failure(error)
        finally:
            keep_alive.cancel()
        await stream.write(last, more=False)


async def _forward(
    deltas: AsyncGenerator[Delta], events: Callable[[Delta], bytes], stream: "_SseStream"
) -> None:
    async with aclosing(deltas):
        async for delta in deltas:
            if part := events(delta):
                await stream.write(part)


class _SseStream:
    def __init__(self, send: Send) -> None:
        self.started = False
        self._send = send
        self._lock = asyncio.Lock()
        self._last_write = time.monotonic()

    async def write(self, part: bytes, *, more: bool = True) -> None:
        async with self._lock:
            if not self.started:
                await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self.started = True
            await self._send({"type": "http.response.body", "body": part, "more_body": more})
            self._last_write = time.monotonic()

    async def keep_alive(self, filler: Callable[[], bytes]) -> None:
        while True:
            if (wait := self._last_write + _KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await self.write(filler())
