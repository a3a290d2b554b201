"""The JSON of completions: builds their bodies and reads their answers."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from expertd_client._types import Choice, Completion, Logprob, Options, ToolCall, Usage

Json: TypeAlias = dict[str, Any]
Messages: TypeAlias = str | Sequence[Mapping[str, Any]]
Prompt: TypeAlias = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]


def chat_body(messages: Messages, options: Options) -> Json:
    listed = (
        [{"role": "user", "content": messages}] if isinstance(messages, str) else list(map(dict, messages))
    )
    top = _top_logprobs(options)
    return _body(options, messages=listed, logprobs=top is not None, top_logprobs=top)


def completion_body(prompt: Prompt, echo: bool, options: Options) -> Json:
    return _body(options, prompt=prompt, echo=echo, logprobs=_top_logprobs(options))


def _body(options: Options, **fields: Any) -> Json:
    given = {name: value for name, value in options.items() if name != "extra_body"}
    return {**given, **fields, **(options.get("extra_body") or {})}


def _top_logprobs(options: Options) -> int | None:
    """Returns how many top logprobs are wanted, and rejects two options of OpenAI's client."""
    if "stream" in options:
        raise TypeError("there is no option `stream`; call chat_stream or complete_stream")
    if "top_logprobs" in options:
        raise TypeError("there is no option `top_logprobs`; give the number as `logprobs`")
    count = options.get("logprobs")
    return None if count is False else 0 if count is True else count


def completion(body: Json) -> Completion:
    """Parses a response or a chunk. It accepts llama-server's too, which omit some fields."""
    usage = _usage(body["usage"]) if body.get("usage") else None
    return Completion(
        id=body["id"], model=body["model"], choices=list(map(_choice, body["choices"])), usage=usage
    )


def _usage(usage: Json) -> Usage:
    return Usage(
        prompt_tokens=usage["prompt_tokens"],
        completion_tokens=usage["completion_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
    )


def _choice(choice: Json) -> Choice:
    message = choice.get("message") or choice.get("delta") or {}
    return Choice(
        index=choice["index"],
        text=choice.get("text") or message.get("content") or "",
        reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
        tool_calls=[_tool_call(*one) for one in enumerate(message.get("tool_calls") or ())],
        finish_reason=choice.get("finish_reason"),
        logprobs=_logprobs(choice["logprobs"]) if choice.get("logprobs") else None,
        token_ids=choice.get("token_ids"),
        experts=choice.get("experts"),
        prompt_experts=choice.get("prompt_experts"),
    )


def _tool_call(position: int, call: Json) -> ToolCall:
    function = call.get("function") or {}
    return ToolCall(
        index=call.get("index", position),
        id=call.get("id") or "",
        name=function.get("name") or "",
        arguments=function.get("arguments") or "",
    )


def _logprobs(given: Json) -> list[Logprob]:
    if "content" in given:
        rows = [
            (one["token"], one["logprob"], {top["token"]: top["logprob"] for top in one["top_logprobs"]})
            for one in given["content"]
        ]
    else:
        rows = list(zip(given["tokens"], given["token_logprobs"], given["top_logprobs"], strict=True))
    return [Logprob(token=token, logprob=logprob, top=top or {}) for token, logprob, top in rows]
