"""The reasoning parser and grammar of most families: optional reasoning, then content with tool calls."""

import functools
import re
from collections.abc import Mapping, Sequence

from expertd.api.parsers.chat_format import ChatFormat
from expertd.api.parsers.event_buffer import EventBuffer
from expertd.api.parsers.events import Arguments, OutputSpec, ToolSpec
from expertd.api.parsers.grammar import SPACE, Grammar, either
from expertd.api.parsers.history import Transform
from expertd.api.parsers.json_text import INVALID, loads
from expertd.api.parsers.literals.literal_grammar import literal_arguments
from expertd.api.parsers.scanner import OutputParser, Reader, Scanner, Sink
from expertd.api.parsers.syntax import ReasoningMarkers, ToolCallSyntax, is_control, markers_in
from expertd.api.parsers.tool_parser import ToolCallParser

_Calls = list[tuple[str, str]]  # each call's name and the JSON of its arguments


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
        markers = {*(syntax.markers if syntax else ()), *markers_in(thinking or ())}
        self.has_tools = syntax is not None
        self.markers = frozenset(markers & added.keys())
        self._hidden = tuple(sorted(filter(is_control, markers)))
        self._openers = (syntax.open, *syntax.aliases) if syntax else ()
        self._call_starts = (*self._openers, syntax.unopened) if syntax and syntax.unopened else self._openers

    def _read(self, scanner: Scanner, output: EventBuffer, spec: OutputSpec, prompt: str) -> Reader[None]:
        early: _Calls = []
        if self._thinking:
            thoughts = Scanner()
            reader = self._read_thoughts(thoughts, output, _unconstrained(spec), early)
            parser = OutputParser(thoughts, reader, list)
            yield from self._read_reasoning(scanner, output, self._thinking, prompt, parser)
        if self._syntax and spec.tools:
            yield from scanner.skip_space(output.content)
        if spec.schema is not None and not (spec.tools and (yield from self._sees_opener(scanner))):
            yield from scanner.until((), output.verbatim)  # its strings may spell out markers
        elif self._syntax and spec.tools:
            yield from self._read_calls(scanner, output, self._syntax, spec)
        else:
            yield from self._read_prose(scanner, (), output.verbatim)
        # A call in the reasoning was a draft if the answer calls that tool, or was cut before it could.
        for name, arguments in [
            call for call in early if call[0] not in output.called and not scanner.truncated
        ]:
            output.call(name)
            output.arguments(arguments)
        output.flush()

    def _read_reasoning(
        self,
        scanner: Scanner,
        output: EventBuffer,
        markers: ReasoningMarkers,
        prompt: str,
        thoughts: OutputParser,
    ) -> Reader[None]:
        yield from scanner.skip_space(output.content)
        if (yield from scanner.take(markers.open)) or prompt.rstrip().endswith(markers.open):
            output.boundary()
            closed = yield from scanner.until((markers.close,), thoughts.push)
            thoughts.push("", last=True, truncated=scanner.truncated and not closed)
            output.boundary()
        if (yield from scanner.take(markers.close)) or prompt.rstrip().endswith(markers.close):
            output.boundary()

    def _read_thoughts(
        self, scanner: Scanner, output: EventBuffer, tools: tuple[ToolSpec, ...], calls: _Calls
    ) -> Reader[None]:
        """Adds to `calls` the whole calls that end the reasoning. One with more thought after it stays."""
        held: list[str] = []  # the text of those calls

        def release() -> None:
            output.reasoning(self._without_markers("".join(held)))
            held.clear()
            calls.clear()

        def think(text: str) -> None:
            if held and text.strip():
                release()
            (held.append if held else output.reasoning)(text)

        while start := (yield from self._read_prose(scanner, self._call_starts if tools else (), think)):
            assert self._syntax
            trial = EventBuffer(parallel=True)
            with scanner.tapped(held.append):
                rest = yield from ToolCallParser(scanner, trial, self._syntax, tools).read(start)
            if (found := _whole_calls(trial)) and not rest.strip():
                calls += found
            else:
                release()
        if scanner.truncated:
            release()

    def _read_calls(
        self, scanner: Scanner, output: EventBuffer, syntax: ToolCallSyntax, spec: OutputSpec
    ) -> Reader[None]:
        calls = ToolCallParser(scanner, output, syntax, spec.tools)
        if syntax.bare and not spec.constrained and (yield from scanner.peek()) in ("[", "{"):
            output.content(self._without_markers((yield from calls.read(""))))
        tools = _unconstrained(spec)
        unopened = ToolCallParser(scanner, output, syntax, tools)
        starts = self._call_starts if tools else self._openers
        while start := (yield from self._read_prose(scanner, starts, output.content)):
            parser = calls if start in self._openers else unopened
            output.content(self._without_markers((yield from parser.read(start))))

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


def _unconstrained(spec: OutputSpec) -> tuple[ToolSpec, ...]:
    """Returns the tools whose calls count in the wrong place too, where no grammar has checked them."""
    if spec.required or spec.schema is not None:
        return ()
    return tuple(tool for tool in spec.tools if not tool.strict)


def _whole_calls(parsed: EventBuffer) -> _Calls:
    """Returns the calls, or none if one is cut short."""
    arguments = [event.text for event in parsed.drain() if isinstance(event, Arguments)]
    if len(arguments) != len(parsed.called) or any(loads(text) is INVALID for text in arguments):
        return []
    return list(zip(parsed.called, arguments, strict=True))


def _arguments(grammar: Grammar, syntax: ToolCallSyntax, tool: ToolSpec) -> str:
    if syntax.tags:
        return grammar.arguments(tool, functools.partial(Grammar.tagged, tags=syntax.tags))
    if syntax.literals:
        translate = functools.partial(literal_arguments, literals=syntax.literals, strict=tool.strict)
        return grammar.arguments(tool, translate)
    return grammar.arguments(tool)


def _calls(grammar: Grammar, syntax: ToolCallSyntax, spec: OutputSpec) -> str:
    """Returns the expression for the calls after the first opening marker."""
    literal = grammar.literal
    middle = syntax.middle
    call_id = f"({literal(syntax.id_marker)} /[A-Za-z0-9]{{9}}/)?" if syntax.id_marker else ""
    if syntax.numbered:
        call_id = "/:[0-9]{1,6}/"
    options = []
    for tool in spec.tools:
        name = syntax.before + tool.name
        head = f"{literal(name)} {call_id} {literal(middle)}" if call_id else literal(name + middle)
        options.append(f"{head} {_arguments(grammar, syntax, tool)} {literal(syntax.after)}")
    call = grammar.rule(either(options))
    between = syntax.between if syntax.last else syntax.between + syntax.open + syntax.first
    more = f"({literal(between)} {call})*" if spec.parallel else ""
    return grammar.rule(f"{literal(syntax.first)} {call} {more} {literal(syntax.last)}")
