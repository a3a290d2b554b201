"""A chat, whichever protocol it came by, and the prompt that it becomes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from expertd.api.generation.request import Prompt, too_long
from expertd.api.generation.tokenizer import TooLong
from expertd.api.http.errors import invalid
from expertd.api.http.json_limits import MAX_CHARACTERS, measure
from expertd.api.http.transport import Json
from expertd.api.parsers import OutputSpec, ToolSpec
from expertd.api.router_client import ServedModel
from expertd.api.structured_output.schemas import enforceable
from expertd.api.structured_output.validation import TooComplex

_LARGEST_SCHEMA = 64 << 10
_MAX_ARGUMENT_VALUES = 1 << 18
_INDENT = 4


class Function(NamedTuple):
    name: str
    description: str | None
    parameters: Json | None
    strict: bool

    @property
    def schema(self) -> Json:
        return self.parameters or {"type": "object", "properties": {}}


class ToolChoice(NamedTuple):
    mode: str = "auto"  # or none, or required
    name: str | None = None


class ResponseSchema(NamedTuple):
    """The JSON schema for structured output, and the request field that gave it."""

    content: Json
    param: str
    strict: bool = True  # if not, it loses the keywords that cannot be enforced

    def checked(self) -> Json:
        _check_size(self.content, self.param)
        try:
            return enforceable(self.content, strict=self.strict)
        except (ValueError, TooComplex) as error:
            raise invalid(self.param, str(error)) from error


def tool_call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]  # in OpenAI's chat format, with string content
    param: str = "messages"
    functions: Sequence[Function] = ()
    choice: ToolChoice = field(default_factory=ToolChoice)
    parallel: bool = True
    schema: ResponseSchema | None = None
    effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def prompt(self, served: ServedModel) -> Prompt:
        format = served.tokenizer.format
        spec = self._output_spec(served)
        text = self._render(served)
        tokens = self._encode(text, served, counting=False)
        try:
            grammar = format.grammar(spec, text)
        except (ValueError, TooComplex) as error:
            param = self.schema.param if self.schema and not spec.tools else "tools"
            raise invalid(param, str(error)) from error
        return Prompt(tokens, grammar=grammar, parser=partial(format.parser, spec, text))

    def tokens(self, served: ServedModel) -> list[int]:
        """Returns the prompt's tokens, even if they exceed the context length."""
        self._output_spec(served)
        return self._encode(self._render(served), served, counting=True)

    @property
    def _offered(self) -> Sequence[Function]:
        return () if self.choice.mode == "none" else self.functions

    def _output_spec(self, served: ServedModel) -> OutputSpec:
        if self._offered and not served.tokenizer.format.has_tools:
            problem = "this model's chat template has no tools that expertd knows; see --chat-template"
            raise invalid("tools", problem, "unsupported_parameter")
        if len({one.name for one in self.functions}) < len(self.functions):
            raise invalid("tools", "two have the same name")
        for function in self.functions:
            _check_size(function.schema, "tools")
        named, required = self.choice.name, self.choice.mode == "required"
        tools = [
            ToolSpec(one.name, one.schema, one.strict) for one in self._offered if named in (None, one.name)
        ]
        if required and not tools:
            raise invalid("tool_choice", f"there is no tool {named!r}" if named else "there are no tools")
        schema = self.schema.checked() if self.schema else None
        return OutputSpec(tuple(tools), required, self.parallel and not named, schema)

    def _render(self, served: ServedModel) -> str:
        functions = [
            {"name": one.name, "description": one.description or "", "parameters": one.schema}
            for one in self._offered
        ]
        variables = served.tokenizer.renderer.effort_variables(self.effort) if self.effort else {}
        if taken := sorted(self.variables.keys() & served.tokenizer.reserved_variables):
            raise invalid("chat_template_kwargs", f"{taken[0]} cannot be set here")
        variables |= {
            **self.variables,
            "tools": [{"type": "function", "function": function} for function in functions] or None,
            "add_generation_prompt": self.add_generation_prompt and not self.continue_final_message,
            "continue_final_message": self.continue_final_message,
        }
        self._check_growth(variables)
        try:
            return served.tokenizer.render(self.messages, **variables)
        except ValueError as error:
            raise invalid(self.param, str(error)) from error

    def _check_growth(self, variables: Json) -> None:
        """Templates indent their variables as JSON, and get the calls' arguments parsed."""
        if _INDENT * measure(variables).nesting > MAX_CHARACTERS:
            param = "tools" if variables["tools"] else "chat_template_kwargs"
            raise invalid(param, "there are too many nested values")
        calls = (call["function"] for message in self.messages for call in message.get("tool_calls") or ())
        if sum(call["arguments"].count(mark) for call in calls for mark in ",:[{") > _MAX_ARGUMENT_VALUES:
            raise invalid(self.param, f"the calls' arguments have more than {_MAX_ARGUMENT_VALUES:,} values")

    def _encode(self, text: str, served: ServedModel, *, counting: bool) -> list[int]:
        try:
            return served.tokenizer.encode_chat(text, counting=counting)
        except TooLong:
            raise too_long(self.param, served) from None


def _check_size(schema: Json, param: str) -> None:
    if len(json.dumps(schema, separators=(",", ":"))) > _LARGEST_SCHEMA:
        raise invalid(param, f"a schema may have at most {_LARGEST_SCHEMA >> 10} KiB")
