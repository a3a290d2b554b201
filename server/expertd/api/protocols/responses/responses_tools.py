"""The tools of /v1/responses. The model sees each as a function, whether custom or in a namespace."""

import contextlib
import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from expertd.api.generation.conversation import Function
from expertd.api.http.transport import Json
from expertd.api.protocols import fields as f

_CLIENTS_OWN = ("function", "custom", "namespace")
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def _run_by_client(tools: Any) -> Any:
    """Agents list tools such as web search whatever the server. The model is not offered those."""
    if not isinstance(tools, list):
        return tools
    return [one for one in tools if not isinstance(one, dict) or one.get("type", "function") in _CLIENTS_OWN]


class CallableTool(f.FunctionBody):
    ignored_fields = frozenset({"defer_loading"})  # every tool is offered from the start

    type: Literal["function", "custom", "namespace"]
    format: Json | None = None  # of a custom tool's input

    def offered_as(self, name: str) -> Function:
        if self.type == "function":
            return self.function()._replace(name=name)
        lines = [self.description]
        if definition := (self.format or {}).get("definition"):
            lines += ["The input follows this grammar:", str(definition)]
        return Function(name, "\n".join(filter(None, lines)), _ONE_STRING, self.strict)


class ResponsesTool(CallableTool):
    tools: Annotated[list[CallableTool], BeforeValidator(_run_by_client)] = Field([], fail_fast=True)

    def members(self) -> list[tuple[str | None, CallableTool]]:
        """Returns the tools of a namespace with its name, or else the tool itself."""
        return [(self.name, tool) for tool in self.tools] if self.type == "namespace" else [(None, self)]


ResponsesTools = Annotated[
    list[ResponsesTool], Field(max_length=f.MAX_TOOLS, fail_fast=True), BeforeValidator(_run_by_client)
]


def custom_arguments(input: str) -> str:
    return json.dumps({"input": input}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """Returns a custom tool's input. A call that was cut short has none, so that nobody runs half of it."""
    with contextlib.suppress(ValueError, RecursionError):
        parsed = json.loads(arguments)
        if isinstance(parsed, dict) and isinstance(input := parsed.get("input"), str):
            return input
        return arguments
    return ""
