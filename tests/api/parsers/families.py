"""A sample answer for every family: those that other tests share, and those that only these tests need."""

from tests.support import formats
from tests.support.formats import ARGUMENTS, Family

DSML = "\uff5cDSML\uff5c"
_KIMI_PARTS = ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
_ALL, _ONE, _ARGUMENTS, _END, _ALL_END = _KIMI = tuple(f"<|tool_{part}|>" for part in _KIMI_PARTS)

FAMILIES = formats.FAMILIES | {
    "gemma": Family(
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        '<|tool_call>call:weather{city:<|"|>Paris<|"|>,days:2}<tool_call|><|tool_call>call:now{}<tool_call|>',
        "<|channel>thought\nHm.\n<channel|>",
    ),
    "kimi": Family(
        _KIMI,
        f"{_ALL}{_ONE}functions.weather:0{_ARGUMENTS}{ARGUMENTS}{_END}"
        f"{_ONE}functions.now:1{_ARGUMENTS}{{}}{_END}{_ALL_END}",
    ),
    "minimax": Family(
        ("<minimax:tool_call>", "</minimax:tool_call>", "<think>", "</think>"),
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Paris</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n'
        '<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    "lfm2": Family(
        ("<|tool_call_start|>", "<|tool_call_end|>"),
        '<|tool_call_start|>[weather(city="Paris", days=2), now()]<|tool_call_end|>',
        signs="List of tools: <|im_start|>",
    ),
    "deepseek-v3.2": Family(
        (DSML, "<think>", "</think>"),
        '<@function_calls>\n<@invoke name="weather">\n'
        '<@parameter name="city" string="true">Paris</@parameter>\n'
        '<@parameter name="days" string="false">2</@parameter>\n</@invoke>\n'
        '<@invoke name="now">\n</@invoke>\n</@function_calls>'.replace("@", DSML),
    ),
}
