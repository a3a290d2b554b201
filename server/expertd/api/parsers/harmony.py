"""gpt-oss writes messages, each with a header that names its channel and perhaps a function to call."""

import re
from collections.abc import Mapping

from expertd.api.parsers import history
from expertd.api.parsers.chat_format import ChatFormat
from expertd.api.parsers.event_buffer import EventBuffer
from expertd.api.parsers.events import OutputSpec
from expertd.api.parsers.grammar import Grammar, either
from expertd.api.parsers.json_text import read_value
from expertd.api.parsers.scanner import Reader, Scanner, Sink, discard

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_MARKERS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS)
SIGNATURE = frozenset({_START, _CHANNEL, _MESSAGE, "<|end|>"})


class HarmonyFormat(ChatFormat):
    """A prompt ends inside a header, after `<|start|>assistant`, or inside an answer to continue."""

    def __init__(self, added: Mapping[str, int], *, has_tools: bool) -> None:
        super().__init__("harmony", added, (history.parse_arguments, history.harmony_turns))
        self.has_tools = has_tools
        self.markers = frozenset(_MARKERS & added.keys())

    def _read(self, scanner: Scanner, output: EventBuffer, spec: OutputSpec, prompt: str) -> Reader[None]:
        names = {f"functions.{tool.name}": tool.name for tool in spec.tools}
        said = False
        header = _open_header(prompt) or (yield from _read_header(scanner))
        while header is not None:
            channel = re.search(rf"{re.escape(_CHANNEL)}\s*(\w*)", header)
            recipient = re.search(r"\bto=([^\s<]+)", header)
            name = names.get(recipient[1]) if recipient else None
            if name:
                yield from scanner.skip_space()
            if name and (yield from scanner.peek()) == "{":
                output.call(name)
                yield from read_value(scanner, output.arguments)
                yield from _read_body(scanner, discard)
            elif channel and channel[1] == "analysis":
                output.boundary()
                yield from _read_body(scanner, output.reasoning)
                output.boundary()
            elif spec.schema is not None and channel and channel[1] == "final":
                yield from scanner.until((), output.verbatim)  # its strings may spell out markers
            else:
                if said:
                    output.paragraph()
                yield from _read_body(scanner, output.content)
                said = True
            header = yield from _read_header(scanner)
        output.flush()

    def _start_rule(self, grammar: Grammar, spec: OutputSpec, prompt: str) -> str:
        """A call ends the answer, so there is never more than one."""
        literal, text = grammar.literal, grammar.text(_MARKERS)
        next_message = literal(f"<|end|>{_START}assistant")

        def aside(channel: str) -> str:
            return f"({literal(_CHANNEL + channel + _MESSAGE)} {text} {next_message})?"

        answers = []
        for tool in spec.tools:
            to = f" to=functions.{tool.name}"
            header = either(map(literal, (f"{_CHANNEL}commentary{to} ", f"{to}{_CHANNEL}commentary ")))
            kind = f"({literal(_CONSTRAIN)})? {literal('json' + _MESSAGE)}"
            answers.append(f"{header} {kind} {grammar.arguments(tool)}")
        if _open_header(prompt) and spec.required:
            return f"{text} {next_message} {either(answers)}"
        if not spec.required:
            body = text if spec.schema is None else grammar.json(spec.schema)
            if _open_header(prompt):
                return body
            answers.append(f"{literal(f'{_CHANNEL}final{_MESSAGE}')} {body}")
        preamble = "" if spec.required or spec.schema is not None else aside("commentary")
        return f"{aside('analysis')} {preamble} {either(answers)}"


def _open_header(prompt: str) -> str:
    """Returns the header of the message that the prompt leaves unfinished, if it does."""
    header, opened, body = prompt.rpartition(_START)[2].partition(_MESSAGE)
    return header if opened and not any(end in body for end in _ENDS) else ""


def _read_header(scanner: Scanner) -> Reader[str | None]:
    """Returns a message's header, or None if the text ends first."""
    pieces: list[str] = []
    while marker := (yield from scanner.until((_MESSAGE, _START, *_ENDS), pieces.append)):
        scanner.advance(len(marker))
        if marker == _MESSAGE:
            return "".join(pieces)
        pieces.clear()
    return None


def _read_body(scanner: Scanner, sink: Sink) -> Reader[None]:
    while (marker := (yield from scanner.until(_MARKERS, sink))) in (_CONSTRAIN, _MESSAGE):
        scanner.advance(len(marker))
