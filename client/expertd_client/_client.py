import os
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar, Unpack, cast
from urllib.parse import quote

import httpx

from expertd_client import _errors, _wire
from expertd_client._layer import Layer
from expertd_client._stream import Stream
from expertd_client._tensors import Encoded
from expertd_client._types import Cluster, Completion, Expert, LayerInfo, Model, Options
from expertd_client._wire import Json, Messages, Prompt

T = TypeVar("T")
Module = TypeVar("Module")
_CONNECT_SECONDS = 10.0


class Client:
    """A connection to a server, by default at EXPERTD_URL or http://127.0.0.1:8000. Threads may share it.

    `api_key` is EXPERTD_API_KEY by default. `timeout` is the longest silence to wait through, in seconds.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float = 600.0,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        url = url or os.environ.get("EXPERTD_URL") or "http://127.0.0.1:8000"
        try:
            base = httpx.URL((url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1"))
        except httpx.InvalidURL as error:
            raise ValueError(f"{url!r} is not a URL: {error}") from None
        key = api_key or os.environ.get("EXPERTD_API_KEY")
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {key.strip()}"} if key else {},
            base_url=base,
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            transport=transport,
        )

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """Answers a conversation. A string stands for one message from the user."""
        return self._call(_wire.CHAT, _wire.completion, _wire.chat_body(messages, options))

    def chat_stream(self, messages: Messages, **options: Unpack[Options]) -> Stream:
        return Stream(self._send(_wire.CHAT, _wire.chat_body(messages, options) | _wire.STREAMED))

    def complete(self, prompt: Prompt, *, echo: bool = False, **options: Unpack[Options]) -> Completion:
        """Continues a text or a list of token ids, or each of a batch of either."""
        return self._call(_wire.COMPLETIONS, _wire.completion, _wire.completion_body(prompt, echo, options))

    def complete_stream(self, prompt: Prompt, *, echo: bool = False, **options: Unpack[Options]) -> Stream:
        return Stream(
            self._send(_wire.COMPLETIONS, _wire.completion_body(prompt, echo, options) | _wire.STREAMED)
        )

    def models(self) -> list[Model]:
        return self._call("v1/models", lambda body: list(map(Model.model_validate, body["data"])))

    def cluster(self) -> Cluster:
        return self._call("v1/cluster", Cluster.model_validate)

    def experts(self) -> list[Expert]:
        return self._call("v1/experts", lambda body: list(map(Expert.model_validate, body["experts"])))

    def layers(self) -> list[LayerInfo]:
        return self._call("v2/models", lambda body: list(map(LayerInfo.model_validate, body["models"])))

    def layer(self, name: str = "layer") -> Layer:
        return self._layer(self._call(f"v2/models/{quote(name, safe='')}", LayerInfo.model_validate))

    def attach(self, model: Module, names: Iterable[str] | None = None) -> Module:
        """Swaps each served layer of a torch model, or those named, for a remote twin. Returns the model.

        If the model is itself the one layer, it returns the twin.
        """
        from expertd_client._torch import attach

        names = [names] if isinstance(names, str) else names
        layers = list(map(self._layer, self.layers()) if names is None else map(self.layer, names))
        return cast(Module, attach(cast(Any, model), layers))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _layer(self, info: LayerInfo) -> Layer:
        def post(body: Encoded) -> httpx.Response:
            path = f"v2/models/{quote(info.name, safe='')}/infer"
            return self._checked(
                self._http.build_request("POST", path, content=body.content, headers=body.headers)
            )

        return Layer(info, post)

    def _call(self, path: str, parse: Callable[[Json], T], body: Json | None = None) -> T:
        response = self._send(path, body)
        with _errors.translated(response.url):
            return parse(response.json())

    def _send(self, path: str, body: Json | None) -> httpx.Response:
        request = self._http.build_request("GET" if body is None else "POST", path, json=body)
        return self._checked(request, stream=bool(body and body.get("stream")))

    def _checked(self, request: httpx.Request, *, stream: bool = False) -> httpx.Response:
        with _errors.translated(request.url):
            response = self._http.send(request, stream=stream)
            if not response.is_success:
                response.read()
                raise _errors.from_response(response)
        return response
