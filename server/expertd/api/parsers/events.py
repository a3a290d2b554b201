"""A request's constraints on the output, and the events that the output is parsed into."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class ToolSpec(NamedTuple):
    name: str
    parameters: dict[str, Any]
    strict: bool = False


@dataclass(frozen=True)
class OutputSpec:
    tools: tuple[ToolSpec, ...] = ()  # the tools that may be called
    required: bool = False
    parallel: bool = True
    schema: dict[str, Any] | None = None  # for structured output

    @property
    def constrained(self) -> bool:
        return self.required or self.schema is not None or any(tool.strict for tool in self.tools)


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class ToolCallStart:
    """A new tool call starts."""

    name: str


@dataclass(frozen=True)
class Arguments:
    """More JSON text of the latest call. A call that was cut short stays unclosed, so nobody runs it."""

    text: str


Event = Reasoning | Content | ToolCallStart | Arguments
