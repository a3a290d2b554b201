"""Builds each call's request and the parser of its response, with no I/O."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx

from expertd_client import _errors, _tensors, _wire
from expertd_client._types import Cluster, Completion, Expert, LayerInfo, Model, Options
from expertd_client._wire import Json, Messages, Prompt

T = TypeVar("T")
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass(frozen=True)
class ApiCall(Generic[T]):
    path: str
    parse: Callable[[httpx.Response], T]
    content: bytes | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        method = "GET" if self.content is None else "POST"
        return http.build_request(method, self.path, content=self.content, headers=self.headers)

    def result(self, response: httpx.Response) -> T:
        with _errors.translated(response.url):
            return self.parse(response)


def chat(messages: Messages, options: Options, *, stream: bool = False) -> ApiCall[Completion]:
    return _generation("v1/chat/completions", _wire.chat_body(messages, options), stream)


def complete(prompt: Prompt, echo: bool, options: Options, *, stream: bool = False) -> ApiCall[Completion]:
    return _generation("v1/completions", _wire.completion_body(prompt, echo, options), stream)


def models() -> ApiCall[list[Model]]:
    return _listing("v1/models", "data", Model.model_validate)


def cluster() -> ApiCall[Cluster]:
    return ApiCall("v1/cluster", lambda response: Cluster.model_validate(response.json()))


def experts() -> ApiCall[list[Expert]]:
    return _listing("v1/experts", "experts", Expert.model_validate)


def layers() -> ApiCall[list[LayerInfo]]:
    return _listing("v2/models", "models", LayerInfo.model_validate)


def layer(name: str) -> ApiCall[LayerInfo]:
    return ApiCall(_layer_path(name), lambda response: LayerInfo.model_validate(response.json()))


def infer(
    name: str,
    x: T,
    mask: Any,
    *,
    expert_idxs: Any = None,
    expert_p: Any = None,
    seed: int | None = None,
    gate_index: int | None = None,
    top_k: int | None = None,
    capacity_factor: float | None = None,
) -> ApiCall[T]:
    inputs = {"input": x, "mask": mask, "expert_idxs": expert_idxs, "expert_p": expert_p}
    parameters = {"seed": seed, "gate_index": gate_index, "top_k": top_k, "capacity_factor": capacity_factor}
    body = _tensors.encode(inputs, {key: value for key, value in parameters.items() if value is not None})
    return ApiCall(f"{_layer_path(name)}/infer", lambda response: _tensors.decode(response, x), *body)


def _generation(path: str, body: Json, stream: bool) -> ApiCall[Completion]:
    sent = body | _STREAMED if stream else body
    content = json.dumps(sent, ensure_ascii=False, allow_nan=False, default=_plain).encode()
    headers = {"Content-Type": "application/json"}
    return ApiCall(path, lambda response: _wire.completion(response.json()), content, headers)


def _plain(value: object) -> object:
    """Of all mappings and sequences, `json` takes only dicts, lists and tuples."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")


def _listing(path: str, key: str, parse: Callable[[Json], T]) -> ApiCall[list[T]]:
    return ApiCall(path, lambda response: list(map(parse, response.json()[key])))


def _layer_path(name: str) -> str:
    return f"v2/models/{quote(name, safe='')}"
