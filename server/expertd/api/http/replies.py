"""A job's response, as JSON or as server-sent events (SSE). A client's disconnect aborts the job."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing
from typing import Protocol

from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from expertd.api.generation.job import Job
from expertd.api.generation.output_processor import Delta
from expertd.api.http import records
from expertd.api.http.byte_budget import ByteBudget
from expertd.api.http.errors import ApiError
from expertd.api.http.json_limits import measure
from expertd.api.http.transport import Json, encode_parts, run_until_disconnect

_KEEP_ALIVE_SECONDS = 5.0
_BYTES_PER_CHOICE, _BYTES_PER_TOKEN = 2048, 16  # a prompt is kept as an array and as messages to a router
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


class Reply(Response):
    memory: int  # about what it holds, in bytes, until it has been sent
    background = None


class PartsReply(Reply):
    """A body whose parts are made on a thread, each when the client has taken the one before."""

    def __init__(self, parts: Iterable[bytes], headers: Mapping[str, str], memory: int = 0) -> None:
        self._parts, self._part_headers, self.memory = iter(parts), headers, memory

    @classmethod
    def of_json(cls, content: Json) -> "PartsReply":
        return cls(encode_parts(content), {"content-type": "application/json"}, measure(content).memory)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        parts = await asyncio.to_thread(_take, self._parts, 2)
        if len(parts) == 1:
            await Response(parts[0], headers=self._part_headers)(scope, receive, send)
        else:
            await run_until_disconnect(self._send_parts(parts, send), receive)

    async def _send_parts(self, parts: list[bytes], send: Send) -> None:
        headers = Headers(self._part_headers).raw
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while parts:
            await send({"type": "http.response.body", "body": b"".join(parts), "more_body": True})
            parts = await asyncio.to_thread(_take, self._parts, 1)
        await send({"type": "http.response.body"})


def _take(parts: Iterator[bytes], count: int) -> list[bytes]:
    return list(itertools.islice(parts, count))


class _JobReply(Reply):
    def __init__(self, job: Job, writer: Writer) -> None:
        self._job, self._writer = job, writer
        texts = sum(len(prompt.grammar) + len(prompt.text) for prompt in job.request.prompts)
        self.memory = texts + _BYTES_PER_TOKEN * job.prompt_tokens + _BYTES_PER_CHOICE * job.request.choices


class JsonReply(_JobReply):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answers: ByteBudget = scope["app"].state.answers
        with answers.share() as share:
            if finished := await run_until_disconnect(self._job.collect(share.resize), receive):
                parts = self._parts(finished[0])
                await PartsReply(parts, {"content-type": "application/json"})(scope, receive, send)

    def _parts(self, choices: list[Delta]) -> Iterator[bytes]:
        yield from encode_parts(self._writer.response(choices))


class SseReply(_JobReply):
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
            records.note_refusal(error)
            last = self._writer.failure(error)
        finally:
            keep_alive.cancel()
        await stream.write(last, more=False)


async def _forward(
    deltas: AsyncGenerator[Delta], events: Callable[[Delta], bytes], stream: "_SseStream"
) -> None:
    async with aclosing(deltas):
        async for delta in deltas:
            if part := await asyncio.to_thread(events, delta) if delta.echoed else events(delta):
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
