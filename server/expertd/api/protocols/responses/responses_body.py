"""The body of /v1/responses. Each request brings its whole conversation."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from expertd.api.generation.conversation import Conversation, tool_call
from expertd.api.generation.request import GenerationRequest
from expertd.api.generation.sampling_params import SamplingParams
from expertd.api.http.errors import invalid
from expertd.api.http.transport import MAX_BODY, Json
from expertd.api.parsers.history import paragraphs
from expertd.api.protocols import fields as f
from expertd.api.protocols.parts import omission, refuse_new_attachments
from expertd.api.protocols.responses.recent_items import RecentItems
from expertd.api.protocols.responses.responses_tools import CallableTool, ResponsesTools, custom_arguments
from expertd.api.router_client import ServedModel

_JOINED = "content", "reasoning_content"
_REQUIRED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "item_reference": ("id",),
}


class Item(f.Body):
    ignored_fields = frozenset({"status", "phase", "encrypted_content", "parsed_arguments", "provider_data"})

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "item_reference",
    ] = "message"
    id: f.Text | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: f.Parts | None = None
    summary: f.Parts | None = None
    call_id: f.Text | None = None
    namespace: f.Text | None = None
    name: f.Text | None = None
    arguments: f.Text | None = None
    input: f.Text | None = None
    output: f.Parts | None = None

    @model_validator(mode="before")
    @classmethod
    def _recast_other_types(cls, item: Any) -> Any:
        """Those are the work of tools that the model is not offered, such as a web search."""
        if isinstance(item, dict) and item.keys() == {"id"}:
            return item | {"type": "item_reference"}
        if not isinstance(item, dict) or not isinstance(kind := item.get("type"), str) or kind in _REQUIRED:
            return item
        if kind.endswith("_call_output") and kind != "computer_call_output" and "output" in item:
            output = item["output"] if isinstance(item["output"], str) else json.dumps(item["output"])
            return {"type": "function_call_output", "call_id": item.get("call_id", ""), "output": output}
        return {"role": "assistant", "content": omission(kind)}

    @model_validator(mode="after")
    def _is_complete(self) -> "Item":
        self.require(*_REQUIRED[self.type])
        return self


class TextOptions(f.Body):
    ignored_fields = frozenset({"verbosity"})

    format: f.TextFormat = f.TextFormat.model_validate({"type": "text"})


def _items(value: Any) -> Any:
    return (
        [{"role": "user", "content": value}]
        if isinstance(value, str)
        else refuse_new_attachments(value, "input")
    )


class ResponsesBody(f.Body, SamplingParams):
    ignored_fields = f.OPENAI_IGNORED - {"metadata", "store"} | {
        "stream_options",
        "client_metadata",
        "max_tool_calls",
    }
    noop_values: ClassVar[f.NoopValues] = {
        "background": (False,),
        "truncation": ("disabled", "auto"),
        "top_logprobs": (0,),
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "response_format"), ()),
        "stop": ([],),
        "logit_bias": ({},),
        "n": (1,),
    }

    synonyms: ClassVar[dict[str, str]] = {"max_tokens": "max_output_tokens"}

    model: str | None = None
    instructions: f.Text | None = None
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=f.MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_items, json_schema_input_type=str | list[Item]),
    ]
    max_output_tokens: f.Count | None = None
    tools: ResponsesTools = []
    tool_choice: f.OpenAIToolChoice
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: f.ReasoningOptions = f.ReasoningOptions()
    chat_template_kwargs: Json = {}
    include: list[str] = Field([], fail_fast=True)
    metadata: Annotated[dict[str, str | float | bool | None], BeforeValidator(f.small)] = {}
    seed: int | None = None
    store: bool = True
    stream: bool = False

    def resolve_references(self, recent: RecentItems) -> None:
        room = MAX_BODY
        for index, item in enumerate(self.input):
            if item.type == "item_reference":
                if (stored := recent.get(item.id or "")) is None:
                    problem = "this server no longer has that item; set store to false, and send whole items"
                    raise invalid(f"input[{index}].id", problem, "item_not_found")
                if (room := room - len(stored)) < 0:
                    raise invalid("input", f"the items that it refers to exceed {MAX_BODY >> 20} MiB")
                self.input[index] = Item.model_validate(json.loads(stored))
        if room < MAX_BODY:
            self.check_size()

    def offered_tools(self) -> list[tuple[str, str | None, CallableTool]]:
        """Returns each tool with its name for the model, and its namespace."""
        members = [member for tool in self.tools for member in tool.members()]
        if len(members) > f.MAX_TOOLS:
            raise invalid("tools", f"there may be at most {f.MAX_TOOLS}, with those in namespaces")
        return [(f.qualified(namespace, tool.name), namespace, tool) for namespace, tool in members]

    def request(self, served: ServedModel) -> GenerationRequest:
        if "message.output_text.logprobs" in self.include:
            raise invalid(
                "include", "log-probabilities come from /v1/chat/completions", "unsupported_parameter"
            )
        conversation = Conversation(
            messages=self._messages(),
            param="input",
            functions=self.tool_choice.among(
                [tool.offered_as(name) for name, _, tool in self.offered_tools()]
            ),
            choice=self.tool_choice.choice,
            parallel=self.parallel_tool_calls,
            schema=self.text.format.response_schema("text.format"),
            effort=self.reasoning.level,
            variables=self.chat_template_kwargs,
        )
        return GenerationRequest(
            [conversation.prompt(served)], "input", self.max_output_tokens, self.given(), seed=self.seed
        )

    def _messages(self) -> list[Json]:
        """The opening instructions become one message, and so do the items of one of the model's turns."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if item.type.endswith("_call_output"):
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
        return [
            message
            | {key: paragraphs(*message[key]) for key in _JOINED if isinstance(message.get(key), list)}
            for message in messages
        ]


def _add_to_turn(turn: Json, item: Item) -> None:
    if item.type.endswith("_call"):
        arguments = (item.arguments or "{}") if item.input is None else custom_arguments(item.input)
        call = tool_call(item.call_id or "", f.qualified(item.namespace, item.name or ""), arguments)
        turn.setdefault("tool_calls", []).append(call)
    elif item.type == "reasoning":
        _append(turn, "reasoning_content", item.content or item.summary)
    else:
        _append(turn, "content", item.content)


def _append(message: Json, key: str, text: str | None) -> None:
    """Gathers the pieces in a list, since joining them one by one takes quadratic time."""
    if text:
        if not isinstance(message.get(key), list):
            message[key] = [message.get(key)]
        message[key].append(text)
