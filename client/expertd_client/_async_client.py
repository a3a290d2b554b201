"""The client for asyncio."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, TypeVar, Unpack, overload

import httpx

from expertd_client import _calls, _errors
from expertd_client._batch import CONCURRENCY, BatchRunner, Outcome, items
from expertd_client._calls import ApiCall
from expertd_client._layer import AsyncLayer
from expertd_client._retries import RetryPolicy
from expertd_client._settings import http_settings
from expertd_client._stream import AsyncStream
from expertd_client._types import Cluster, Completion, Expert, LayerInfo, Model, Options
from expertd_client._wire import Messages, Prompt

T = TypeVar("T")


class AsyncClient:
    """`Client` with every call awaited, and no `attach`. The tasks of one loop may share it."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float = 600.0,
        retries: int = 2,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._retries = RetryPolicy(retries)
        self._http = httpx.AsyncClient(**http_settings(url, api_key, timeout), transport=transport)

    @property
    def url(self) -> str:
        return str(self._http.base_url).rstrip("/")

    async def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        return await self._run(_calls.chat(messages, options))

    async def chat_stream(self, messages: Messages, **options: Unpack[Options]) -> AsyncStream:
        return await self._stream(_calls.chat(messages, options, stream=True))

    @overload
    async def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: Literal[False] = False,
        **options: Unpack[Options],
    ) -> list[Completion]: ...

    @overload
    async def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool,
        **options: Unpack[Options],
    ) -> list[Outcome]: ...

    async def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        concurrency: int = CONCURRENCY,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **options: Unpack[Options],
    ) -> Sequence[Outcome]:
        calls = [_calls.chat(messages, options) for messages in items(conversations)]
        return await BatchRunner(calls, concurrency, progress, return_exceptions).in_tasks(self._run)

    async def complete(self, prompt: Prompt, *, echo: bool = False, **options: Unpack[Options]) -> Completion:
        return await self._run(_calls.complete(prompt, echo, options))

    async def complete_stream(
        self, prompt: Prompt, *, echo: bool = False, **options: Unpack[Options]
    ) -> AsyncStream:
        return await self._stream(_calls.complete(prompt, echo, options, stream=True))

    @overload
    async def complete_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        echo: bool = False,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: Literal[False] = False,
        **options: Unpack[Options],
    ) -> list[Completion]: ...

    @overload
    async def complete_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        echo: bool = False,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool,
        **options: Unpack[Options],
    ) -> list[Outcome]: ...

    async def complete_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        echo: bool = False,
        concurrency: int = CONCURRENCY,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **options: Unpack[Options],
    ) -> Sequence[Outcome]:
        calls = [_calls.complete(prompt, echo, options) for prompt in items(prompts)]
        return await BatchRunner(calls, concurrency, progress, return_exceptions).in_tasks(self._run)

    async def models(self) -> list[Model]:
        return await self._run(_calls.models())

    async def cluster(self) -> Cluster:
        return await self._run(_calls.cluster())

    async def experts(self) -> list[Expert]:
        return await self._run(_calls.experts())

    async def layers(self) -> list[LayerInfo]:
        return await self._run(_calls.layers())

    async def layer(self, name: str = "layer") -> AsyncLayer:
        return AsyncLayer(await self._run(_calls.layer(name)), self._run)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _run(self, call: ApiCall[T]) -> T:
        return call.result(await self._retrying(call, stream=False))

    async def _stream(self, call: ApiCall[Completion]) -> AsyncStream:
        return AsyncStream(await self._retrying(call, stream=True))

    async def _retrying(self, call: ApiCall[Any], *, stream: bool) -> httpx.Response:
        retried = 0
        while True:
            try:
                return await self._send(call, stream=stream)
            except _errors.StatusError as error:
                if (seconds := self._retries.delay(error, retried)) is None:
                    raise
            await asyncio.sleep(seconds)
            retried += 1

    async def _send(self, call: ApiCall[Any], *, stream: bool) -> httpx.Response:
        request = call.request(self._http)
        with _errors.translated(request.url):
            response = await self._http.send(request, stream=stream)
            if not response.is_success:
                await response.aread()
                raise _errors.from_response(response)
        return response
