"""The body of Anthropic's /v1/messages."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from expertd.api.generation.conversation import Conversation, Function, ToolChoice, tool_call
from expertd.api.generation.request import GenerationRequest
from expertd.api.generation.sampling_params import SamplingParams
from expertd.api.http.transport import Json
from expertd.api.protocols import fields as f
from expertd.api.protocols.parts import part_text, refuse_new_attachments
from expertd.api.router_client import ServedModel

# Claude Code's first system block. It changes between sessions, which would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_REQUIRED = {
    "text": ("text",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
}


class ContentBlock(f.Body):
    ignored_fields = frozenset(
        {"cache_control", "citations", "signature", "data", "caller", "parsed_output"}
        | {"provider_specific_fields"}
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
    def _is_complete(self) -> "ContentBlock":
        self.require(*_REQUIRED[self.type])
        return self


def _blocks(value: Any) -> Any:
    if not isinstance(value, list):
        return [{"type": "text", "text": value}] if isinstance(value, str) else value
    return [
        {"type": "text", "text": part_text(block)}
        if isinstance(block, dict) and str(block.get("type", "text")) not in _REQUIRED
        else block
        for block in value
    ]


class AnthropicMessage(f.Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[ContentBlock],
        Field(fail_fast=True),
        BeforeValidator(_blocks, json_schema_input_type=str | list[ContentBlock]),
    ]

    def normalized(self) -> Iterator[Json]:
        """Each result of a tool is a message of its own."""
        results = self._of("tool_result")
        for one in results:
            content = f"Error: {one.content}" if one.is_error else one.content
            yield {"role": "tool", "content": content, "tool_call_id": one.tool_use_id}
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

    def _of(self, kind: str) -> list[ContentBlock]:
        return [block for block in self.content if block.type == kind]


class AnthropicTool(f.Body):
    ignored_fields = frozenset(
        {"cache_control", "eager_input_streaming", "defer_loading", "input_examples", "allowed_callers"}
    )

    type: Literal["custom"] = "custom"
    name: f.Name
    description: f.Text | None = None
    input_schema: Json
    strict: bool = False


class AnthropicToolChoice(f.Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: f.Name | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _is_complete(self) -> "AnthropicToolChoice":
        if self.type == "tool":
            self.require("name")
        return self

    def normalized(self) -> ToolChoice:
        if self.type in ("auto", "none"):
            return ToolChoice(self.type)
        return ToolChoice("required", self.name if self.type == "tool" else None)


class ThinkingConfig(f.Body):
    ignored_fields = frozenset({"budget_tokens", "display"})

    type: Literal["enabled", "adaptive", "disabled"]


class OutputConfig(f.Body):
    effort: f.Effort | None = None
    format: f.TextFormat | None = None


class MessagesBody(f.Body, SamplingParams):
    ignored_fields = frozenset(
        {"metadata", "service_tier", "cache_control", "context_management", "inference_geo", "speed"}
    )
    noop_values: ClassVar[f.NoopValues] = {
        "mcp_servers": ([],),
        "container": (),
        "response_format": (),
        "logit_bias": ({},),
        "n": (1,),
    }
    synonyms: ClassVar[dict[str, str]] = {"stop": "stop_sequences"}

    model: str | None = None
    system: f.Parts = ""
    messages: Annotated[
        list[AnthropicMessage],
        Field(min_length=1, max_length=f.MAX_MESSAGES, fail_fast=True),
        BeforeValidator(lambda given: refuse_new_attachments(given, "messages")),
    ]
    max_tokens: f.Count | None = None
    stop_sequences: f.StopStrings = []
    tools: Annotated[list[AnthropicTool], Field(max_length=f.MAX_TOOLS, fail_fast=True)] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: f.TextFormat | None = None
    chat_template_kwargs: Json = {}
    seed: int | None = None
    stream: bool = False

    def request(self, served: ServedModel) -> GenerationRequest:
        prompts = [self.conversation().prompt(served)]
        return GenerationRequest(
            prompts, "messages", self.max_tokens, self.given(), seed=self.seed, stop=self.stop_sequences
        )

    def conversation(self) -> Conversation:
        system = _BILLING_HEADER.sub("", self.system)
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += [one for message in self.messages for one in message.normalized()]
        last = messages[-1]
        prefilled = last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last
        format = self.output_config.format or self.output_format
        effort = self.output_config.effort
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "medium"
        return Conversation(
            messages=messages,
            functions=[
                Function(one.name, one.description, one.input_schema, one.strict) for one in self.tools
            ],
            choice=self.tool_choice.normalized(),
            parallel=not self.tool_choice.disable_parallel_tool_use,
            schema=format.response_schema("output_config.format") if format else None,
            effort=effort,
            variables=self.chat_template_kwargs,
            continue_final_message=prefilled,
        )
