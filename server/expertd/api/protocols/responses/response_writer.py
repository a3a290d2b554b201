"""The response of /v1/responses."""

import itertools
import time
from collections.abc import Iterator

from expertd.api.generation.job import Job
from expertd.api.http.errors import ApiError
from expertd.api.http.transport import Json, named_event
from expertd.api.protocols.blocks import BlockWriter, OutputBlock
from expertd.api.protocols.responses.recent_items import RecentItems
from expertd.api.protocols.responses.responses_body import ResponsesBody
from expertd.api.protocols.responses.responses_tools import custom_input

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_STATUSES = {None: "in_progress", "length": "incomplete"}


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, job: Job, recent: RecentItems) -> None:
        super().__init__(job)
        self._numbers = itertools.count()
        self._recent = recent if body.store else None
        self._tools = {name: (namespace, tool) for name, namespace, tool in body.offered_tools()}
        mode, name = body.tool_choice.choice
        sampling = {**job.served.defaults, **body.given()}
        self._head = {
            "id": job.new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": job.served.name,
            "error": None,
            "store": False,
            "temperature": sampling["temperature"],
            "top_p": sampling["top_p"],
            "tool_choice": {"type": "function", "name": name} if name else mode,
            "tools": [
                tool.model_dump(exclude={"format", "tools"} - tool.model_fields_set) for tool in body.tools
            ],
            **body.model_dump(
                include={"instructions", "max_output_tokens", "parallel_tool_calls", "metadata"}
            ),
        }

    def encode(self, content: Json) -> bytes:
        return named_event(content | {"sequence_number": next(self._numbers)})

    def summary(self) -> Json:
        status = _STATUSES.get(self._finish_reason, "completed")
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block, self._status_of(block)) for block in self._blocks],
            "usage": self._usage() if self._finish_reason else None,
        }

    def on_start(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self.summary()}

    def on_block_start(self, block: OutputBlock) -> Iterator[Json]:
        item: Json = self._item(block, "in_progress") | ({} if block.kind == "call" else {"content": []})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **_place(block), "part": _part(block)}

    def on_block_delta(self, block: OutputBlock, text: str) -> Iterator[Json]:
        if not self._is_custom(block):  # whose input is known only once its JSON is whole
            yield _stream_event(block, "delta") | {"delta": text}

    def on_block_end(self, block: OutputBlock) -> Iterator[Json]:
        item = self._item(block, self._status_of(block))
        if self._recent:
            self._recent.add(item)
        if self._is_custom(block):
            yield {"type": "response.custom_tool_call_input.delta", **_place(block), "delta": item["input"]}
            yield {"type": "response.custom_tool_call_input.done", **_place(block), "input": item["input"]}
        elif block.kind == "call":
            yield _stream_event(block, "done") | {"name": item["name"], "arguments": block.text}
        else:
            yield _stream_event(block, "done") | {"text": block.text}
            yield {"type": "response.content_part.done", **_place(block), "part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def on_end(self) -> Iterator[Json]:
        response = self.summary()
        yield {"type": f"response.{response['status']}", "response": response}

    def failure(self, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self.summary() | {"status": "failed", "error": {"code": code, "message": error.message}}
        failed = {"type": "response.failed", "response": response}
        return b"".join(map(self.encode, [*self._opening(), failed]))

    def keep_alive(self) -> bytes:
        """An event, since Codex's idle timer does not count comments."""
        events = list(self._opening()) or [{"type": "response.in_progress", "response": self.summary()}]
        return b"".join(map(self.encode, events))

    def _is_custom(self, block: OutputBlock) -> bool:
        return block.kind == "call" and self._tools[block.name][1].type == "custom"

    def _item(self, block: OutputBlock, status: str) -> Json:
        item = {"id": _ID_PREFIXES[block.kind] + block.id, "status": status}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}
        namespace, tool = self._tools[block.name]
        item |= {"call_id": block.call_id, "name": tool.name} | (
            {"namespace": namespace} if namespace else {}
        )
        if tool.type == "custom":
            return {**item, "type": "custom_tool_call", "input": custom_input(block.text)}
        return {**item, "type": "function_call", "arguments": block.text}

    def _status_of(self, block: OutputBlock) -> str:
        return "incomplete" if self._finish_reason == "length" and block is self._blocks[-1] else "completed"

    def _usage(self) -> Json:
        job = self._job
        return {
            "input_tokens": job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": job.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": job.reasoning_tokens},
            "total_tokens": job.prompt_tokens + job.completion_tokens,
        }


def _part(block: OutputBlock) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _STREAMS[block.kind], "text": block.text, **extras}


def _place(block: OutputBlock) -> Json:
    place = {"item_id": _ID_PREFIXES[block.kind] + block.id, "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _stream_event(block: OutputBlock, step: str) -> Json:
    extras: Json = {"logprobs": []} if block.kind == "text" else {}
    return {"type": f"response.{_STREAMS[block.kind]}.{step}", **_place(block), **extras}
