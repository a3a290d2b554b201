"""A tiny template and a sample answer for each family, and ways to parse answers and to walk grammars."""

import itertools
import json
import random
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from expertd.api.parsers import (
    Arguments,
    ChatFormat,
    Content,
    Event,
    OutputSpec,
    Reasoning,
    ToolCallStart,
    ToolSpec,
    detect,
)

WEATHER = ToolSpec(
    "weather",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
)
NOW = ToolSpec("now", {})
TOOLS = (WEATHER, NOW)
ARGUMENTS = '{"city": "Paris", "days": 2}'
CALLS = [("weather", {"city": "Paris", "days": 2}), ("now", {})]

_DEEPSEEK = ("calls_begin", "call_begin", "sep", "call_end", "calls_end")
_ALL, _ONE, _SEP, _END, _ALL_END = DEEPSEEK = tuple(
    f"<\uff5ctool_{name}\uff5c>".replace("_", "\u2581") for name in _DEEPSEEK
)
_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_GLM = (*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_OBJECTS = (f'{{"name": "weather", "arguments": {ARGUMENTS}}}', '{"name": "now", "arguments": {}}')
_GLM_CALLS = (
    "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Paris</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>"
)


class Family(NamedTuple):
    tokens: tuple[str, ...]
    calls: str  # CALLS, as the model writes them
    thought: str = "<think>\nHm.\n</think>\n\n"
    says: str = "{}"
    signs: str = ""  # what else is in its template

    def format(self, *, tokens: bool = True) -> ChatFormat:
        added = {text: 257 + index for index, text in enumerate(self.tokens)} if tokens else {}
        return detect("{{ tools }}" + self.signs + self.thought + self.calls, added)


FAMILIES = {
    "granite": Family(("<|tool_call|>",), f"<|tool_call|>[{', '.join(_OBJECTS)}]", signs="<|start_of_role|>"),
    "hermes": Family(_TAGS, "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _OBJECTS)),
    "qwen-xml": Family(
        _TAGS,
        "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n<parameter=days>\n2\n"
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "glm": Family(_GLM, _GLM_CALLS),
    "glm-compact": Family(_GLM, _GLM_CALLS.replace("\n", "")),
    "mistral": Family(("[TOOL_CALLS]",), f"[TOOL_CALLS][{', '.join(_OBJECTS)}]"),
    "mistral-args": Family(
        ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{{}}",
        "[THINK]Hm.[/THINK]",
    ),
    "deepseek-v3": Family(
        DEEPSEEK,
        f"{_ALL}{_ONE}function{_SEP}weather\n```json\n{ARGUMENTS}\n```{_END}\n"
        f"{_ONE}function{_SEP}now\n```json\n{{}}\n```{_END}{_ALL_END}",
    ),
    "deepseek-v3.1": Family(
        DEEPSEEK, f"{_ALL}{_ONE}weather{_SEP}{ARGUMENTS}{_END}{_ONE}now{_SEP}{{}}{_END}{_ALL_END}"
    ),
    "harmony": Family(
        ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"),
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
    ),
}


class Answer(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, object]]


def events(format: ChatFormat, spec: OutputSpec, chunks: Iterable[str], prompt: str = "") -> list[Event]:
    """With neighbours of one kind joined."""
    parser = format.parser(spec, prompt)
    parsed = [event for chunk in chunks for event in parser.push(chunk)] + parser.push("", last=True)
    assert all(isinstance(event, ToolCallStart) or event.text for event in parsed)
    merged: list[Event] = []
    for kind, group in itertools.groupby(parsed, type):
        run = list(group)
        merged += run if kind is ToolCallStart else [kind("".join(event.text for event in run))]
    return merged


def answer(format: ChatFormat, spec: OutputSpec, text: str, prompt: str = "") -> Answer:
    parsed = events(format, spec, [text], prompt)
    reasoning, content = ("".join(e.text for e in parsed if type(e) is kind) for kind in (Reasoning, Content))
    names = [event.name for event in parsed if isinstance(event, ToolCallStart)]
    arguments = [json.loads(event.text) for event in parsed if isinstance(event, Arguments)]
    return Answer(reasoning, content, list(zip(names, arguments, strict=True)))


class Vocabulary:
    """Each byte, the end token, and then a family's marks as special tokens."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self, marks: tuple[str, ...]) -> None:
        self._marks = marks
        self._pieces = [bytes([byte]) for byte in range(256)] + [b""] + [mark.encode() for mark in marks]
        self.tokens = [*self._pieces[:256], b"\xff<end>", *(b"\xff" + mark.encode() for mark in marks)]
        self.special_token_ids = list(range(256, len(self.tokens)))
        self._tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)

    def accepts(self, grammar: str, text: str) -> bool:
        matcher, rest = self._matcher(grammar), text.encode()
        while rest:
            marks = (257 + index for index, mark in enumerate(self._marks) if rest.startswith(mark.encode()))
            token = next(marks, rest[0])
            if token not in self._allowed(matcher):
                return False
            matcher.consume_token(token)
            rest = rest.removeprefix(self._pieces[token])
        return self.eos_token_id in self._allowed(matcher)

    def walk(self, grammar: str, seed: int, marks: tuple[str, ...]) -> str:
        """A random text of the grammar. It leans to what closes things, and to spelling out marks."""
        matcher, chance, text, wish = self._matcher(grammar), random.Random(seed), b"", b""
        weights = dict.fromkeys([*b'"}],\n', *self.special_token_ids], 30)
        memory = [*marks, "\n</parameter>", "</think>", "</arg_value>", "<tool_call>"]
        for _ in range(20_000):
            allowed = self._allowed(matcher)
            assert not matcher.is_error(), (text, matcher.get_error())
            if not wish and chance.random() < 0.2:
                wish = chance.choice(memory).encode()
            if wish and wish[0] in allowed:
                token, wish = wish[0], wish[1:]
            else:
                (token,), wish = chance.choices(allowed, [weights.get(t, 1) for t in allowed]), b""
            if token == self.eos_token_id:
                return text.decode()
            matcher.consume_token(token)
            text += self._pieces[token]
        raise AssertionError(f"the walk never ended: {text[:300]!r}")

    def _matcher(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def _allowed(self, matcher: LLMatcher) -> list[int]:
        bias = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        return np.flatnonzero(bias[: len(self.tokens)]).tolist()
