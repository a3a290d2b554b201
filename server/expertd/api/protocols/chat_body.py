"""The body of /v1/chat/completions."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from expertd.api.generation.conversation import Conversation, tool_call
from expertd.api.generation.request import GenerationRequest, Prompt
from expertd.api.http.errors import invalid
from expertd.api.http.transport import Json
from expertd.api.parsers.history import paragraphs
from expertd.api.protocols import fields as f
from expertd.api.protocols.generation_body import GenerationBody
from expertd.api.protocols.parts import omission, refuse_new_attachments
from expertd.api.router_client import ServedModel


class CalledFunction(f.Body):
    ignored_fields = frozenset({"parsed_arguments"})

    name: f.Text
    arguments: f.Text = "{}"


class ChatToolCall(f.Body):
    ignored_fields = frozenset({"index", "provider_specific_fields"})

    id: f.Text = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(f.Body):
    ignored_fields = frozenset(
        {"annotations", "refusal", "parsed", "cache_control", "provider_specific_fields", "thinking_blocks"}
    )

    noop_values: ClassVar[f.NoopValues] = {"function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: f.Parts | None = None
    name: f.Text | None = None
    reasoning: f.Text | None = None
    reasoning_content: f.Text | None = None
    tool_calls: list[ChatToolCall] = Field([], fail_fast=True)
    tool_call_id: f.Text | None = None
    images: Annotated[list[Any], AfterValidator(lambda given: [None] * len(given))] = Field([])  # Ollama's

    @model_validator(mode="after")
    def _needs_content(self) -> "ChatMessage":
        if self.role != "assistant":
            self.require("content")
        return self

    def normalized(self) -> Json:
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [
                tool_call(one.id, one.function.name, one.function.arguments) for one in self.tool_calls
            ],
            "tool_call_id": self.tool_call_id,
        }
        content = paragraphs(self.content, omission("image") if self.images else None)
        return {"role": self.role, "content": content} | {k: v for k, v in optional.items() if v}


class ChatTool(f.Body):
    ignored_fields = frozenset({"cache_control"})

    type: Literal["function"]
    function: f.FunctionBody


class TemplateParams(f.Body):
    """The chat template's inputs, apart from the messages."""

    tools: Annotated[list[ChatTool], Field(max_length=f.MAX_TOOLS, fail_fast=True)] = []
    tool_choice: f.OpenAIToolChoice
    parallel_tool_calls: bool = True
    reasoning_effort: f.Effort | None = None
    reasoning: f.ReasoningOptions = f.ReasoningOptions()
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        return Conversation(
            messages=[message.normalized() for message in messages],
            functions=self.tool_choice.among([tool.function.function() for tool in self.tools]),
            choice=self.tool_choice.choice,
            parallel=self.parallel_tool_calls,
            effort=self.reasoning_effort or self.reasoning.level,
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


ChatMessages = Annotated[
    list[ChatMessage],
    Field(min_length=1, max_length=f.MAX_MESSAGES, fail_fast=True),
    BeforeValidator(lambda given: refuse_new_attachments(given, "messages")),
]


class ChatBody(GenerationBody, TemplateParams):
    noop_values: ClassVar[f.NoopValues] = GenerationBody.noop_values | {
        "echo": (False,),
        "add_special_tokens": (False,),
        "max_completion_tokens": (-1,),
    }

    messages: ChatMessages
    max_completion_tokens: f.Count | None = None
    logprobs: bool = False
    top_logprobs: f.TopCount = 0

    def request(self, served: ServedModel) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        prompt = replace(self.conversation(self.messages), schema=self.answer_schema).prompt(served)
        if grammar := self.structured_outputs.grammar():
            if self.tools and self.tool_choice.choice.mode != "none":
                raise invalid("structured_outputs", "a choice or a regex cannot be given with tools")
            prompt = Prompt(prompt.tokens, grammar=grammar)  # the whole output, so no reasoning is parsed
        return replace(
            self._request([prompt], "messages"),
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
