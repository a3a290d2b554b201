"""The blocking client."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, TypeVar, Unpack, cast, overload

import httpx

from expertd_client import _calls, _errors
from expertd_client._batch import CONCURRENCY, Batch, Outcome, items
from expertd_client._calls import Call
from expertd_client._layer import Layer
from expertd_client._retries import Retries
from expertd_client._settings import http_settings
from expertd_client._stream import Stream
from expertd_client._types import Cluster, Completion, Expert, LayerInfo, Model, Options
from expertd_client._wire import Messages, Prompt

T = TypeVar("T")
Module = TypeVar("Module")


class Client:
    """A connection to a server, by default at EXPERTD_URL or http://127.0.0.1:8000. Threads may share it.

    `api_key` is EXPERTD_API_KEY by default. `timeout` is the longest silence to wait through, in seconds.
    `retries` is how often to ask again after a 429 or a 503.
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
        self._retries = Retries(retries)
        self._http = httpx.Client(**http_settings(url, api_key, timeout), transport=transport)

    @property
    def url(self) -> str:
        """The server's, without `/v1` or a last slash."""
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
        return Batch(calls, concurrency, progress, return_exceptions).in_threads(self._collect)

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
        return Batch(calls, concurrency, progress, return_exceptions).in_threads(self._collect)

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

    def _run(self, call: Call[T]) -> T:
        return call.result(self._retrying(lambda: self._send(call, stream=False), threading.Event()))

    def _stream(self, call: Call[Completion]) -> Stream:
        return Stream(self._retrying(lambda: self._send(call, stream=True), threading.Event()))

    def _collect(self, call: Call[Completion], abandoned: threading.Event) -> Completion:
        """A whole answer, read as a stream, since only between chunks can a thread give it up."""

        def attempt() -> Completion:
            with Stream(self._send(call, stream=True)) as stream:
                chunks = list(itertools.takewhile(lambda _: not abandoned.is_set(), stream))
            with _errors.translated(self._http.base_url):
                return Completion.join(chunks)

        return self._retrying(attempt, abandoned)

    def _retrying(self, attempt: Callable[[], T], abandoned: threading.Event) -> T:
        retried = 0
        while True:
            try:
                return attempt()
            except _errors.StatusError as error:
                if (seconds := self._retries.pause(error, retried)) is None or abandoned.wait(seconds):
                    raise
            retried += 1

    def _send(self, call: Call[Any], *, stream: bool) -> httpx.Response:
        request = call.request(self._http)
        with _errors.translated(request.url):
            response = self._http.send(request, stream=stream)
            if not response.is_success:
                response.read()
                raise _errors.from_response(response)
        return response
