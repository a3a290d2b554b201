"""Builds requests and reads answers, with no I/O."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from expertd_client._types import Choice, Completion, Logprob, Options, Usage

Json: TypeAlias = dict[str, Any]
Messages: TypeAlias = str | Sequence[Mapping[str, Any]]
Prompt: TypeAlias = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]

CHAT, COMPLETIONS = "v1/chat/completions", "v1/completions"
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def chat_body(messages: Messages, options: Options) -> Json:
    listed = (
        [{"role": "user", "content": messages}] if isinstance(messages, str) else list(map(dict, messages))
    )
    top = _best_count(options)
    return {**options, "messages": listed, "logprobs": top is not None, "top_logprobs": top}


def completion_body(prompt: Prompt, echo: bool, options: Options) -> Json:
    return {**options, "prompt": prompt, "echo": echo, "logprobs": _best_count(options)}


def _best_count(options: Options) -> int | None:
    """Also refuses the two spellings of OpenAI's client that mean something else here."""
    if "stream" in options:
        raise TypeError("there is no option `stream`; call chat_stream or complete_stream")
    if "top_logprobs" in options:
        raise TypeError("there is no option `top_logprobs`; give the number as `logprobs`")
    count = options.get("logprobs")
    return None if count is False else 0 if count is True else count


def completion(body: Json) -> Completion:
    usage = body.get("usage") and Usage(**body["usage"], **body["usage"]["prompt_tokens_details"])
    return Completion(
        id=body["id"], model=body["model"], choices=list(map(_choice, body["choices"])), usage=usage
    )


def _choice(choice: Json) -> Choice:
    message = choice.get("message") or choice.get("delta") or {}
    return Choice(
        index=choice["index"],
        text=choice.get("text") or message.get("content") or "",
        finish_reason=choice["finish_reason"],
        logprobs=choice["logprobs"] and _logprobs(choice["logprobs"]),
        token_ids=choice.get("token_ids"),
    )


def _logprobs(given: Json) -> list[Logprob]:
    if "content" in given:
        rows = [
            (
                entry["token"],
                entry["logprob"],
                {best["token"]: best["logprob"] for best in entry["top_logprobs"]},
            )
            for entry in given["content"]
        ]
    else:
        rows = list(zip(given["tokens"], given["token_logprobs"], given["top_logprobs"], strict=True))
    return [Logprob(token=token, logprob=logprob, top=top or {}) for token, logprob, top in rows]
