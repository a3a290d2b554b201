"""The body of Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from expertd.api.generation.conversation import Conversation, Function, ToolChoice, tool_call
from expertd.api.generation.request import Request
from expertd.api.generation.sampling import Sampling
from expertd.api.http.transport import Json
from expertd.api.protocols import fields as f
from expertd.api.router_client import Served

_NEEDED = {
    "text": ("text",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
}


class Block(f.Body):
    bookkeeping = frozenset(
        {
            "cache_control",
            "citations",
            "signature",
            "data",
            "caller",
            "parsed_output",
            "provider_specific_fields",
        }
    )

    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: f.Text | None = None
    thinking: f.Text | None = None
    id: f.Text | None = None
    name: f.Text | None = None
    input: Json | None = None
    tool_use_id: f.Text | None = None
    content: f.Parts = ""
    is_error: bool = False

    @model_validator(mode="after")
    def _is_complete(self) -> "Block":
        self.need(*_NEEDED[self.type])
        return self


def _blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Message(f.Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block], Field(fail_fast=True), BeforeValidator(_blocks, json_schema_input_type=str | list[Block])
    ]

    def plain(self) -> Iterator[Json]:
        """Each result of a tool is a message of its own."""
        results = self._of("tool_result")
        for one in results:
            yield {
                "role": "tool",
                "content": "Error: " * one.is_error + one.content,
                "tool_call_id": one.tool_use_id,
            }
        message: Json = {"role": self.role, "content": "\n".join(one.text or "" for one in self._of("text"))}
        if thoughts := self._of("thinking"):
            message["reasoning_content"] = "\n".join(one.thinking or "" for one in thoughts)
        if uses := self._of("tool_use"):
            message["tool_calls"] = [
                tool_call(one.id or "", one.name or "", json.dumps(one.input, ensure_ascii=False))
                for one in uses
            ]
        if len(results) < len(self.content) or not results:
            yield message

    def _of(self, kind: str) -> list[Block]:
        return [block for block in self.content if block.type == kind]


class Tool(f.Body):
    bookkeeping = frozenset(
        {"cache_control", "eager_input_streaming", "defer_loading", "input_examples", "allowed_callers"}
    )

    type: Literal["custom"] = "custom"
    name: f.Name
    description: f.Text | None = None
    input_schema: Json
    strict: bool = False


class Choice(f.Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: f.Name | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _is_complete(self) -> "Choice":
        if self.type == "tool":
            self.need("name")
        return self

    def plain(self) -> ToolChoice:
        if self.type in ("auto", "none"):
            return ToolChoice(self.type)
        return ToolChoice("required", self.name if self.type == "tool" else None)


class Thinking(f.Body):
    bookkeeping = frozenset({"budget_tokens", "display"})

    type: Literal["enabled", "adaptive", "disabled"]


class OutputConfig(f.Body):
    effort: f.Effort | None = None
    format: f.TextFormat | None = None


class MessagesBody(f.Body, Sampling):
    bookkeeping = frozenset(
        {"metadata", "service_tier", "cache_control", "context_management", "inference_geo", "speed"}
    )
    neutral: ClassVar[f.Neutral] = {"mcp_servers": ([],)}

    model: str | None = None
    system: f.Parts = ""
    messages: Annotated[list[Message], Field(min_length=1, max_length=f.MAX_MESSAGES)]
    max_tokens: f.Count | None = None
    stop_sequences: f.StopStrings = []
    tools: Annotated[list[Tool], Field(max_length=f.MAX_TOOLS)] = []
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: f.TextFormat | None = None
    chat_template_kwargs: Json = {}
    seed: int | None = None
    stream: bool = False

    def request(self, served: Served) -> Request:
        prompts = [self.conversation().prompt(served)]
        return Request(
            prompts, "messages", self.max_tokens, self.given(), seed=self.seed, stop=self.stop_sequences
        )

    def conversation(self) -> Conversation:
        messages = [{"role": "system", "content": self.system}] * bool(self.system)
        messages += [one for message in self.messages for one in message.plain()]
        format, effort, last = (
            self.output_config.format or self.output_format,
            self.output_config.effort,
            messages[-1],
        )
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "medium"
        return Conversation(
            messages=messages,
            functions=[
                Function(one.name, one.description, one.input_schema, one.strict) for one in self.tools
            ],
            choice=self.tool_choice.plain(),
            parallel=not self.tool_choice.disable_parallel_tool_use,
            schema=format.wanted("output_config.format") if format else None,
            effort=effort,
            variables=self.chat_template_kwargs,
            continues_turn=last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last,
        )
