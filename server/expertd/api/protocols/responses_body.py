"""The body of /v1/responses. Nothing is stored, so each request brings its whole conversation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from expertd.api.generation.conversation import Conversation, tool_call
from expertd.api.generation.request import GenerationRequest
from expertd.api.generation.sampling_params import SamplingParams
from expertd.api.http.errors import invalid
from expertd.api.http.transport import Json
from expertd.api.protocols import fields as f
from expertd.api.router_client import ServedModel

_REQUIRED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


class Item(f.Body):
    ignored_fields = frozenset(
        {"id", "status", "phase", "encrypted_content", "parsed_arguments", "provider_data"}
    )

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: f.Parts | None = None
    summary: f.Parts | None = None
    call_id: f.Text | None = None
    name: f.Text | None = None
    arguments: f.Text | None = None
    output: f.Parts | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> "Item":
        self.require(*_REQUIRED[self.type])
        return self


class ResponsesTool(f.FunctionBody):
    noop_values: ClassVar[f.NoopValues] = {"defer_loading": (False,)}

    type: Literal["function"]


def _functions(tools: Any) -> Any:
    """Agents list tools such as web search whatever the server. The model is not offered those."""
    if not isinstance(tools, list):
        return tools
    return [
        tool for tool in tools if not isinstance(tool, dict) or tool.get("type", "function") == "function"
    ]


class TextOptions(f.Body):
    ignored_fields = frozenset({"verbosity"})

    format: f.TextFormat = f.TextFormat.model_validate({"type": "text"})


class ReasoningOptions(f.Body):
    ignored_fields = frozenset({"summary", "generate_summary"})

    effort: f.Effort | None = None


def _items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(f.Body, SamplingParams):
    ignored_fields = f.OPENAI_IGNORED - {"metadata"} | {
        "stream_options",
        "client_metadata",
        "max_tool_calls",
    }
    noop_values: ClassVar[f.NoopValues] = {
        "background": (False,),
        "truncation": ("disabled", "auto"),
        "top_logprobs": (0,),
    }

    model: str | None = None
    instructions: f.Text | None = None
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=f.MAX_MESSAGES),
        BeforeValidator(_items, json_schema_input_type=str | list[Item]),
    ]
    max_output_tokens: f.Count | None = None
    tools: Annotated[list[ResponsesTool], Field(max_length=f.MAX_TOOLS), BeforeValidator(_functions)] = []
    tool_choice: f.OpenAIToolChoice
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: Json = {}
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, str | float | bool | None] = {}
    seed: int | None = None
    stream: bool = False

    def request(self, served: ServedModel) -> GenerationRequest:
        if "message.output_text.logprobs" in self.include:
            raise invalid(
                "include", "log-probabilities come from /v1/chat/completions", "unsupported_parameter"
            )
        conversation = Conversation(
            messages=self._messages(),
            param="input",
            functions=[tool.function() for tool in self.tools],
            choice=self.tool_choice,
            parallel=self.parallel_tool_calls,
            schema=self.text.format.response_schema("text.format"),
            effort=self.reasoning.effort,
            variables=self.chat_template_kwargs,
        )
        return GenerationRequest(
            [conversation.prompt(served)], "input", self.max_output_tokens, self.given(), seed=self.seed
        )

    def _messages(self) -> list[Json]:
        """The opening instructions become one message, and so do the items of one of the model's turns."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if item.type == "function_call_output":
                messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
            elif item.type != "message" or item.role == "assistant":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                _add_to_turn(messages[-1], item)
            elif (
                item.role != "user" and len(messages) == 1 and messages[0]["role"] in ("system", "developer")
            ):
                _append(messages[0], "content", item.content)
            else:
                messages.append({"role": item.role, "content": item.content})
        return messages


def _add_to_turn(turn: Json, item: Item) -> None:
    if item.type == "function_call":
        call = tool_call(item.call_id or "", item.name or "", item.arguments or "{}")
        turn.setdefault("tool_calls", []).append(call)
    elif item.type == "reasoning":
        _append(turn, "reasoning_content", item.content or item.summary)
    else:
        _append(turn, "content", item.content)


def _append(message: Json, key: str, text: str | None) -> None:
    if text:
        message[key] = f"{message[key]}\n\n{text}" if message.get(key) else text
