"""The blocking client."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, TypeVar, Unpack, cast, overload

import httpx

from expertd_client import _calls, _errors
from expertd_client._batch import CONCURRENCY, BatchRunner, Outcome, items
from expertd_client._calls import ApiCall
from expertd_client._layer import Layer
from expertd_client._retries import RetryPolicy
from expertd_client._settings import http_settings
from expertd_client._stream import Stream
from expertd_client._types import Cluster, Completion, Expert, LayerInfo, Model, Options
from expertd_client._wire import Messages, Prompt

T = TypeVar("T")
Module = TypeVar("Module")


class Client:
    """A connection to a server, by default at EXPERTD_URL or http://127.0.0.1:8000. Threads may share it.

    `api_key` is EXPERTD_API_KEY by default. `timeout` is the read timeout, in seconds.
    `retries` is how many times to retry after a 429 or a 503.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float = 600.0,
        retries: int = 2,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._retries = RetryPolicy(retries)
        self._http = httpx.Client(**http_settings(url, api_key, timeout), transport=transport)

    @property
    def url(self) -> str:
        """The server's base URL, without `/v1` or a trailing slash."""
        return str(self._http.base_url).rstrip("/")

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """Answers a conversation. A string stands for one message from the user."""
        return self._run(_calls.chat(messages, options))

    def chat_stream(self, messages: Messages, **options: Unpack[Options]) -> Stream:
        return self._stream(_calls.chat(messages, options, stream=True))

    @overload
    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: Literal[False] = False,
        **options: Unpack[Options],
    ) -> list[Completion]: ...

    @overload
    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool,
        **options: Unpack[Options],
    ) -> list[Outcome]: ...

    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        concurrency: int = CONCURRENCY,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **options: Unpack[Options],
    ) -> Sequence[Outcome]:
        """Answers each conversation, `concurrency` at a time, and returns the answers in order.

        A failure stops no other. At the end it raises a `BatchError` that holds every result, or with
        `return_exceptions` stands in its answer's place. The progress bar is on by default on a terminal.
        """
        calls = [_calls.chat(messages, options, stream=True) for messages in items(conversations)]
        return BatchRunner(calls, concurrency, progress, return_exceptions).in_threads(self._collect)

    def complete(self, prompt: Prompt, *, echo: bool = False, **options: Unpack[Options]) -> Completion:
        """Continues a text or a list of token ids, or each of a batch of either."""
        return self._run(_calls.complete(prompt, echo, options))

    def complete_stream(self, prompt: Prompt, *, echo: bool = False, **options: Unpack[Options]) -> Stream:
        return self._stream(_calls.complete(prompt, echo, options, stream=True))

    @overload
    def complete_batch(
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
    def complete_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        echo: bool = False,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool,
        **options: Unpack[Options],
    ) -> list[Outcome]: ...

    def complete_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        echo: bool = False,
        concurrency: int = CONCURRENCY,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **options: Unpack[Options],
    ) -> Sequence[Outcome]:
        """As `chat_batch`, with one request for each prompt."""
        calls = [_calls.complete(prompt, echo, options, stream=True) for prompt in items(prompts)]
        return BatchRunner(calls, concurrency, progress, return_exceptions).in_threads(self._collect)

    def models(self) -> list[Model]:
        return self._run(_calls.models())

    def cluster(self) -> Cluster:
        return self._run(_calls.cluster())

    def experts(self) -> list[Expert]:
        return self._run(_calls.experts())

    def layers(self) -> list[LayerInfo]:
        return self._run(_calls.layers())

    def layer(self, name: str = "layer") -> Layer:
        return Layer(self._run(_calls.layer(name)), self._run)

    def attach(self, model: Module, names: Iterable[str] | None = None) -> Module:
        """Swaps each served layer of a torch model, or those named, for a remote twin. Returns the model.

        If the model is itself the one layer, it returns the twin.
        """
        from expertd_client._torch import attach

        if names is None:
            layers = [Layer(info, self._run) for info in self.layers()]
        else:
            layers = list(map(self.layer, [names] if isinstance(names, str) else names))
        return cast(Module, attach(cast(Any, model), layers))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, call: ApiCall[T]) -> T:
        return call.result(self._retrying(lambda: self._send(call, stream=False), threading.Event()))

    def _stream(self, call: ApiCall[Completion]) -> Stream:
        return Stream(self._retrying(lambda: self._send(call, stream=True), threading.Event()))

    def _collect(self, call: ApiCall[Completion], cancelled: threading.Event) -> Completion:
        """Reads a whole answer as a stream, since a thread can be cancelled only between chunks."""

        def attempt() -> Completion:
            with Stream(self._send(call, stream=True)) as stream:
                chunks = list(itertools.takewhile(lambda _: not cancelled.is_set(), stream))
            with _errors.translated(self._http.base_url):
                return Completion.join(chunks)

        return self._retrying(attempt, cancelled)

    def _retrying(self, attempt: Callable[[], T], cancelled: threading.Event) -> T:
        retried = 0
        while True:
            try:
                return attempt()
            except _errors.StatusError as error:
                if (seconds := self._retries.delay(error, retried)) is None or cancelled.wait(seconds):
                    raise
            retried += 1

    def _send(self, call: ApiCall[Any], *, stream: bool) -> httpx.Response:
        request = call.request(self._http)
        with _errors.translated(request.url):
            response = self._http.send(request, stream=stream)
            if not response.is_success:
                response.read()
                raise _errors.from_response(response)
        return response
