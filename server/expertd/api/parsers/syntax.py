"""Each family's tool call syntax, as data. The parser and the grammar both follow it."""

import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

_DSML = "\uff5cDSML\uff5c"
# A piece of syntax that has no whitespace inside.
MARKER = re.compile(r"(<[^<>\s]+>|\[[A-Z_/]+\])")
# A piece of syntax that a vocabulary may hold as one token: a marker, or the token inside DeepSeek's tags.
TOKEN = re.compile(rf"({_DSML}|(?!</?{_DSML})(?:{MARKER.pattern[1:-1]}))")


class ReasoningMarkers(NamedTuple):
    open: str
    close: str


class Tags(NamedTuple):
    """Arguments written one by one, with strings unquoted: `key KEY value VALUE close`."""

    key: str
    value: str
    close: str
    json_value: str = ""  # takes the place of `value` before anything but a string


class Literals(NamedTuple):
    """Arguments written as `open KEY assign VALUE separator ... close`, with lists and objects nested."""

    open: str
    assign: str
    separator: str
    close: str
    quote: str = ""  # surrounds strings, which have no escapes; with none, values are written as in Python
    sorts_keys: bool = False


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
    tags: Tags | None = None
    literals: Literals | None = None  # with neither these nor tags, the arguments are JSON
    numbered: bool = False  # a colon and an index follow the name
    id_marker: str = ""  # it and an id may follow the name
    aliases: tuple[str, ...] = ()  # what models write in place of `open`
    unopened: str = ""  # how a call starts in the midst of content, when a model forgets `open`
    bare: bool = False  # an answer may start with its calls, and no `open`

    @property
    def in_object(self) -> bool:
        """Whether a call is one JSON object, whose keys a model may write in any order."""
        return self.before == _OBJECT.before

    @property
    def markers(self) -> set[str]:
        return markers_in([*astuple(self), *(self.tags or ()), *(self.literals or ())])

    @property
    def arguments_start(self) -> str:
        """The first character after `middle`."""
        return "<" if self.tags else self.literals.open if self.literals else "{"


def markers_in(parts: Iterable[object]) -> set[str]:
    texts = [part for part in parts if isinstance(part, str)]
    return {marker for text in texts for pattern in (MARKER, TOKEN) for marker in pattern.findall(text)}


def is_control(marker: str) -> bool:
    """Whether a marker means nothing to a reader. A tag such as <think> may be what an answer is about."""
    return not re.fullmatch(r"</?\w+>", marker)


THINK = ReasoningMarkers("<think>", "</think>")
MISTRAL_THINK = ReasoningMarkers("[THINK]", "[/THINK]")
GEMMA_THINK = ReasoningMarkers("<|channel>thought", "<channel|>")
REASONING_MARKERS = (THINK, MISTRAL_THINK, GEMMA_THINK)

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
    unopened="<function=",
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
DEEPSEEK_V32 = ToolCallSyntax(
    f"<{_DSML}function_calls>",
    first="\n",
    before=f'<{_DSML}invoke name="',
    middle='">\n',
    tags=Tags(f'<{_DSML}parameter name="', '" string="true">', f"</{_DSML}parameter>\n", '" string="false">'),
    after=f"</{_DSML}invoke>\n",
    last=f"</{_DSML}function_calls>",
)
MINIMAX = ToolCallSyntax(
    "<minimax:tool_call>",
    first="\n",
    before='<invoke name="',
    middle='">\n',
    tags=Tags('<parameter name="', '">', "</parameter>\n"),
    after="</invoke>\n",
    last="</minimax:tool_call>",
)
KIMI = ToolCallSyntax(
    "<|tool_calls_section_begin|>",
    before="<|tool_call_begin|>functions.",
    numbered=True,
    middle="<|tool_call_argument_begin|>",
    after="<|tool_call_end|>",
    last="<|tool_calls_section_end|>",
)
GEMMA = ToolCallSyntax(
    "<|tool_call>",
    before="call:",
    literals=Literals("{", ":", ",", "}", quote='<|"|>', sorts_keys=True),
    after="<tool_call|>",
)
PYTHON_LITERALS = Literals("(", "=", ", ", ")")
LFM2 = ToolCallSyntax(
    "<|tool_call_start|>", first="[", literals=PYTHON_LITERALS, between=", ", last="]<|tool_call_end|>"
)
