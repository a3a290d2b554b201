"""An answer's chunks, read from an open response."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Self

import httpx

from expertd_client import _errors
from expertd_client._sse import SseDecoder
from expertd_client._types import Completion

_closing: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


class _Reader:
    def __init__(self, response: httpx.Response) -> None:
        self._response = response
        self._decoder = SseDecoder(response.url)
        self._closed = False

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """A read that fails because the stream was closed under it is no error."""
        try:
            with _errors.translated(self._response.url):
                yield
        except _errors.TransportError:
            if not self._closed:
                raise


class Stream(_Reader, Iterator[Completion]):
    """An answer's chunks. Closing it, or dropping it, frees the connection and stops the generation."""

    def __init__(self, response: httpx.Response) -> None:
        super().__init__(response)
        self._bytes = response.iter_bytes()

    def __next__(self) -> Completion:
        try:
            with self._reading():
                while not self._closed:
                    if (chunk := self._decoder.take()) is not None:
                        return chunk
                    if (data := next(self._bytes, None)) is None:
                        self._decoder.end()
                        break
                    self._decoder.feed(data)
        except BaseException:
            self.close()
            raise
        self.close()
        raise StopIteration

    def close(self) -> None:
        """Any thread may call it. A reader then sees the stream end."""
        self._closed = True
        self._response.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class AsyncStream(_Reader, AsyncIterator[Completion]):
    """An answer's chunks. Closing it, dropping it or cancelling its reader stops the generation."""

    def __init__(self, response: httpx.Response) -> None:
        super().__init__(response)
        self._bytes = response.aiter_bytes()
        self._loop = asyncio.get_running_loop()

    async def __anext__(self) -> Completion:
        try:
            with self._reading():
                while not self._closed:
                    if (chunk := self._decoder.take()) is not None:
                        return chunk
                    if (data := await anext(self._bytes, None)) is None:
                        self._decoder.end()
                        break
                    self._decoder.feed(data)
        except BaseException:
            await self.aclose()
            raise
        await self.aclose()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Any task may call it. A reader then sees the stream end."""
        self._closed = True
        await self._response.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if not self._response.is_closed and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(_close_soon, self._response)


def _close_soon(response: httpx.Response) -> None:
    task = asyncio.create_task(response.aclose())
    _closing.add(task)
    task.add_done_callback(_closing.discard)
