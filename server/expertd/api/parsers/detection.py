"""Detects a model's chat format from its chat template."""

import functools
import re
from collections.abc import Mapping

from expertd.api.parsers import harmony, history, past_calls, syntax
from expertd.api.parsers.chat_format import ChatFormat
from expertd.api.parsers.inline import InlineFormat

_KIMI_IDS_BY_MESSAGE = functools.partial(past_calls.kimi_ids, per_message=True)
# The first family whose whole signature is in the template wins.
_FAMILIES: tuple[tuple[str, syntax.ToolCallSyntax, tuple[str, ...], tuple[history.Transform, ...]], ...] = (
    ("granite", syntax.GRANITE, ("<|tool_call|>", "<|start_of_role|>"), (history.granite_turns,)),
    ("gemma", syntax.GEMMA, (syntax.GEMMA.open, "<tool_call|>"), ()),
    ("kimi", syntax.KIMI, (syntax.KIMI.open, "':' + loop.index0"), (_KIMI_IDS_BY_MESSAGE,)),
    ("kimi", syntax.KIMI, (syntax.KIMI.open,), (past_calls.kimi_ids,)),
    ("minimax", syntax.MINIMAX, (syntax.MINIMAX.open, "<invoke name="), ()),
    ("lfm2", syntax.LFM2, (syntax.LFM2.open, "tool_calls"), ()),
    ("lfm2", syntax.LFM2, ("List of tools: ", "<|im_start|>"), (past_calls.lfm2_turns,)),
    ("deepseek-v3.2", syntax.DEEPSEEK_V32, ("\uff5cDSML\uff5c", "function_calls>"), ()),
    ("qwen-xml", syntax.QWEN_XML, ("<tool_call>", "<function=", "<parameter="), ()),
    ("glm", syntax.GLM_COMPACT, ("<tool_call>", "</arg_key><arg_value>"), ()),
    ("glm", syntax.GLM, ("<tool_call>", "<arg_key>"), ()),
    ("hermes", syntax.HERMES, ("<tool_call>", "</tool_call>", '"arguments'), ()),
    ("mistral-args", syntax.MISTRAL_ARGS, ("[TOOL_CALLS]", "[ARGS]"), (history.shorten_ids,)),
    ("mistral", syntax.MISTRAL, ("[TOOL_CALLS]",), (history.shorten_ids,)),
    ("deepseek-v3", syntax.DEEPSEEK_V3, (syntax.DEEPSEEK_V3.open, "```json"), (history.null_content,)),
    ("deepseek-v3.1", syntax.DEEPSEEK_V31, (syntax.DEEPSEEK_V31.open,), (history.null_content,)),
)
_JOINS_ARGUMENTS = re.compile(r"\['arguments'\]\s*\+")  # such a template needs them as a string
_READS_TOOLS = re.compile(r"\{[{%][^{}]*\btools\b")


def detect(template: str, added: Mapping[str, int]) -> ChatFormat:
    """`template` is the chat template's source, and `added` gives the id of each added token's text."""
    if added.keys() >= harmony.SIGNATURE:
        return harmony.HarmonyFormat(added, has_tools="tools" in template)
    thinking = next(
        (markers for markers in syntax.REASONING_MARKERS if any(marker in template for marker in markers)),
        None,
    )
    first = () if _JOINS_ARGUMENTS.search(template) else (history.parse_arguments,)
    for name, calls, signature, transforms in _FAMILIES:
        if all(part in template for part in signature):
            if not _READS_TOOLS.search(template):
                transforms = (*transforms, functools.partial(history.list_tools, calls))
            return InlineFormat(name, added, (*first, *transforms), calls, thinking)
    return InlineFormat("plain", added, first, None, thinking)
