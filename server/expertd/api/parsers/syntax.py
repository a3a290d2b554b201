"""Each family's tool call syntax, as data. The parser and the grammar both follow it."""

import re
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

# A piece of syntax that a vocabulary may hold as one token.
MARKER = re.compile(r"(<[^<>\s]+>|\[[A-Z_/]+\])")


class ReasoningMarkers(NamedTuple):
    open: str
    close: str


class Tags(NamedTuple):
    """Arguments written one by one, with strings unquoted: `key KEY value VALUE close`."""

    key: str
    value: str
    close: str


@dataclass(frozen=True)
class ToolCallSyntax:
    """Calls are `open first CALL between CALL last`, and a CALL is `before NAME middle ARGUMENTS after`.

    With no `last`, each call has an `open` of its own. The parser takes any whitespace between these parts.
    """

    open: str
    first: str = ""
    before: str = ""
    middle: str = ""
    after: str = ""
    between: str = ""
    last: str = ""
    tags: Tags | None = None  # otherwise the arguments are JSON
    id_marker: str = ""  # it and an id may follow the name
    aliases: tuple[str, ...] = ()  # what models write in place of `open`
    bare: bool = False  # an answer may start with its calls, and no `open`

    @property
    def in_object(self) -> bool:
        """Whether a call is one JSON object, whose keys a model may write in any order."""
        return self.before == _OBJECT.before

    @property
    def markers(self) -> set[str]:
        parts = [*astuple(self), *(self.tags or ())]
        return {marker for part in parts if isinstance(part, str) for marker in MARKER.findall(part)}


def is_control(marker: str) -> bool:
    """Whether a marker means nothing to a reader. A tag such as <think> may be what an answer is about."""
    return not re.fullmatch(r"</?\w+>", marker)


THINK = ReasoningMarkers("<think>", "</think>")
MISTRAL_THINK = ReasoningMarkers("[THINK]", "[/THINK]")

_OBJECT = ToolCallSyntax("", before='{"name": "', middle='", "arguments": ', after="}")
_LIST = replace(_OBJECT, first="[", between=", ", last="]")
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>".format
_CALL_BEGIN, _CALL_END, _SEPARATOR = map(_DEEPSEEK, ("call\u2581begin", "call\u2581end", "sep"))

GRANITE = replace(_LIST, open="<|tool_call|>", aliases=("<tool_call>",), bare=True)
HERMES = replace(_OBJECT, open="<tool_call>", first="\n", after="}\n</tool_call>", between="\n")
MISTRAL = replace(_LIST, open="[TOOL_CALLS]")
MISTRAL_ARGS = ToolCallSyntax("[TOOL_CALLS]", middle="[ARGS]", id_marker="[CALL_ID]")
QWEN_XML = ToolCallSyntax(
    "<tool_call>",
    before="\n<function=",
    middle=">\n",
    tags=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    after="</function>\n</tool_call>",
    between="\n",
)
GLM = ToolCallSyntax(
    "<tool_call>",
    middle="\n",
    tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    after="</tool_call>",
    between="\n",
)
GLM_COMPACT = ToolCallSyntax(
    "<tool_call>", tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"), after="</tool_call>"
)
DEEPSEEK_V31 = ToolCallSyntax(
    _DEEPSEEK("calls\u2581begin"),
    before=_CALL_BEGIN,
    middle=_SEPARATOR,
    after=_CALL_END,
    last=_DEEPSEEK("calls\u2581end"),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    before=f"{_CALL_BEGIN}function{_SEPARATOR}",
    middle="\n```json\n",
    after=f"\n```{_CALL_END}",
    between="\n",
)
