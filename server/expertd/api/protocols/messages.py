"""The response of Anthropic's /v1/messages."""

import contextlib
import json
from collections.abc import Iterator

from expertd.api.generation.job import Job
from expertd.api.http.errors import ApiError
from expertd.api.http.transport import Json
from expertd.api.protocols.blocks import BlockWriter, OutputBlock
from expertd.api.protocols.messages_body import MessagesBody

_STOP_REASONS = {None: None, "stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    def __init__(self, body: MessagesBody, job: Job) -> None:
        super().__init__(job)
        id = job.new_id("msg_")
        self._head = {"id": id, "type": "message", "role": "assistant", "model": job.served.name}

    def summary(self) -> Json:
        content = list(map(_content, self._blocks))
        return {**self._head, "content": content, **self._stop(), "usage": self._usage()}

    def on_start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.summary()}

    def on_block_start(self, block: OutputBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def on_block_delta(self, block: OutputBlock, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def on_block_end(self, block: OutputBlock) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def on_end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> bytes:
        return self.encode(error.anthropic_body)

    def _stop(self) -> Json:
        stop = self._latest.stop if self._latest and self._finish_reason == "stop" else None
        return {
            "stop_reason": "stop_sequence" if stop else _STOP_REASONS[self._finish_reason],
            "stop_sequence": stop,
        }

    def _usage(self) -> Json:
        job = self._job
        return {
            "input_tokens": job.prompt_tokens - job.cached_tokens,
            "cache_read_input_tokens": job.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": job.completion_tokens,
        }


def _content(block: OutputBlock) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> Json:
    """The protocol has no way to give arguments that were cut short."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments), dict):
            return parsed
    return {}
