"""The reasoning parser and grammar of most families: optional reasoning, then content with tool calls."""

import re
from collections.abc import Mapping, Sequence

from expertd.api.parsers.chat_format import ChatFormat
from expertd.api.parsers.event_buffer import EventBuffer
from expertd.api.parsers.events import OutputSpec
from expertd.api.parsers.grammar import SPACE, Grammar, either
from expertd.api.parsers.history import Transform
from expertd.api.parsers.scanner import Reader, Scanner, Sink
from expertd.api.parsers.syntax import ReasoningMarkers, ToolCallSyntax, is_control
from expertd.api.parsers.tool_parser import ToolCallParser


class InlineFormat(ChatFormat):
    def __init__(
        self,
        name: str,
        added: Mapping[str, int],
        transforms: Sequence[Transform],
        syntax: ToolCallSyntax | None,
        thinking: ReasoningMarkers | None,
    ) -> None:
        super().__init__(name, added, transforms)
        self._syntax, self._thinking = syntax, thinking
        markers = {*(syntax.markers if syntax else ()), *(thinking or ())}
        self.has_tools = syntax is not None
        self.markers = frozenset(markers & added.keys())
        self._hidden = tuple(sorted(filter(is_control, markers)))
        self._openers = (syntax.open, *syntax.aliases) if syntax else ()

    def _read(self, scanner: Scanner, output: EventBuffer, spec: OutputSpec, prompt: str) -> Reader[None]:
        if self._thinking:
            yield from self._read_reasoning(scanner, output, self._thinking, prompt)
        if self._syntax and spec.tools:
            yield from scanner.skip_space(output.content)
        if spec.schema is not None and not (spec.tools and (yield from self._sees_opener(scanner))):
            yield from scanner.until((), output.verbatim)  # its strings may spell out markers
        elif self._syntax and spec.tools:
            yield from self._read_calls(scanner, output, self._syntax, spec)
        else:
            yield from self._read_prose(scanner, (), output.verbatim)
        output.flush()

    def _read_reasoning(
        self, scanner: Scanner, output: EventBuffer, markers: ReasoningMarkers, prompt: str
    ) -> Reader[None]:
        yield from scanner.skip_space(output.content)
        if (yield from scanner.take(markers.open)) or prompt.rstrip().endswith(markers.open):
            output.boundary()
            yield from self._read_prose(scanner, (markers.close,), output.reasoning)
            output.boundary()
        if (yield from scanner.take(markers.close)) or prompt.rstrip().endswith(markers.close):
            output.boundary()

    def _read_calls(
        self, scanner: Scanner, output: EventBuffer, syntax: ToolCallSyntax, spec: OutputSpec
    ) -> Reader[None]:
        calls = ToolCallParser(scanner, output, syntax, spec.tools)
        if syntax.bare and not spec.constrained and (yield from scanner.peek()) in ("[", "{"):
            output.content(self._without_markers((yield from calls.read(""))))
        while opener := (yield from self._read_prose(scanner, self._openers, output.content)):
            output.content(self._without_markers((yield from calls.read(opener))))

    def _read_prose(self, scanner: Scanner, ends: tuple[str, ...], sink: Sink) -> Reader[str]:
        while (marker := (yield from scanner.until(ends + self._hidden, sink))) and marker not in ends:
            scanner.advance(len(marker))
        return marker

    def _sees_opener(self, scanner: Scanner) -> Reader[bool]:
        for opener in self._openers:
            if (yield from scanner.sees(opener)):
                return True
        return False

    def _without_markers(self, text: str) -> str:
        return re.sub("|".join(map(re.escape, self._hidden)), "", text)

    def _start_rule(self, grammar: Grammar, spec: OutputSpec, prompt: str) -> str:
        answers = [] if spec.schema is None or spec.required else [grammar.json(spec.schema)]
        space = SPACE if self._thinking else ""
        if self._syntax and spec.tools:
            calls = _calls(grammar, self._syntax, spec)
            if spec.required or spec.schema is not None:
                answers.append(f"{either(map(grammar.literal, self._openers))} {calls}")
            else:
                opened = either(grammar.through(marker, without=self._openers) for marker in self._openers)
                answers = [grammar.text(self._openers), f"{opened} {calls}"]
                space = ""
        answer = grammar.rule(f"{space} {either(answers)}")
        if not self._thinking or prompt.rstrip().endswith(self._thinking.close):
            return answer
        thought = grammar.through(self._thinking.close)
        if prompt.rstrip().endswith(self._thinking.open):
            return f"{thought} {answer}"
        return f"({SPACE} {grammar.literal(self._thinking.open)} {thought})? {answer}"


def _calls(grammar: Grammar, syntax: ToolCallSyntax, spec: OutputSpec) -> str:
    """Returns the expression for the calls after the first opening marker."""
    literal = grammar.literal
    middle = syntax.middle
    call_id = f"({literal(syntax.id_marker)} /[A-Za-z0-9]{{9}}/)?" if syntax.id_marker else ""
    options = []
    for tool in spec.tools:
        name = syntax.before + tool.name
        head = f"{literal(name)} {call_id} {literal(middle)}" if call_id else literal(name + middle)
        options.append(f"{head} {grammar.arguments(tool, syntax.tags)} {literal(syntax.after)}")
    call = grammar.rule(either(options))
    between = syntax.between if syntax.last else syntax.between + syntax.open + syntax.first
    more = f"({literal(between)} {call})*" if spec.parallel else ""
    return grammar.rule(f"{literal(syntax.first)} {call} {more} {literal(syntax.last)}")
