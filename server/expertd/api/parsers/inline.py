"""Most families write one text: perhaps reasoning, then content with calls in it."""

import re
from collections.abc import Mapping, Sequence

from expertd.api.parsers.calls import CallReader
from expertd.api.parsers.events import Ask
from expertd.api.parsers.format import Format
from expertd.api.parsers.grammar import SPACE, Grammar, either
from expertd.api.parsers.history import Step
from expertd.api.parsers.output import Output
from expertd.api.parsers.scanner import Reader, Scanner, Sink
from expertd.api.parsers.syntax import Syntax, Thinking, is_control


class Inline(Format):
    def __init__(
        self,
        name: str,
        added: Mapping[str, int],
        steps: Sequence[Step],
        syntax: Syntax | None,
        thinking: Thinking | None,
    ) -> None:
        super().__init__(name, added, steps)
        self._syntax, self._thinking = syntax, thinking
        marks = {*(syntax.marks if syntax else ()), *(thinking or ())}
        self.has_tools = syntax is not None
        self.marks = frozenset(marks & added.keys())
        self._hidden = tuple(sorted(filter(is_control, marks)))
        self._openers = (syntax.open, *syntax.aliases) if syntax else ()

    def _read(self, scanner: Scanner, output: Output, ask: Ask, prompt: str) -> Reader[None]:
        if self._thinking:
            yield from self._read_reasoning(scanner, output, self._thinking, prompt)
        if self._syntax and ask.tools:
            yield from scanner.skip_space(output.content)
        if ask.schema is not None and not (ask.tools and (yield from self._sees_opener(scanner))):
            yield from scanner.until((), output.verbatim)  # its strings may spell out marks
        elif self._syntax and ask.tools:
            yield from self._read_calls(scanner, output, self._syntax, ask)
        else:
            yield from self._read_prose(scanner, (), output.verbatim)
        output.flush()

    def _read_reasoning(self, scanner: Scanner, output: Output, marks: Thinking, prompt: str) -> Reader[None]:
        yield from scanner.skip_space(output.content)
        if (yield from scanner.take(marks.open)) or prompt.rstrip().endswith(marks.open):
            output.boundary()
            yield from self._read_prose(scanner, (marks.close,), output.reasoning)
            output.boundary()
        if (yield from scanner.take(marks.close)) or prompt.rstrip().endswith(marks.close):
            output.boundary()

    def _read_calls(self, scanner: Scanner, output: Output, syntax: Syntax, ask: Ask) -> Reader[None]:
        calls = CallReader(scanner, output, syntax, ask.tools)
        if syntax.bare and not ask.constrained and (yield from scanner.peek()) in ("[", "{"):
            output.content(self._without_marks((yield from calls.read(""))))
        while opener := (yield from self._read_prose(scanner, self._openers, output.content)):
            output.content(self._without_marks((yield from calls.read(opener))))

    def _read_prose(self, scanner: Scanner, ends: tuple[str, ...], sink: Sink) -> Reader[str]:
        while (mark := (yield from scanner.until(ends + self._hidden, sink))) and mark not in ends:
            scanner.advance(len(mark))
        return mark

    def _sees_opener(self, scanner: Scanner) -> Reader[bool]:
        for opener in self._openers:
            if (yield from scanner.sees(opener)):
                return True
        return False

    def _without_marks(self, text: str) -> str:
        return re.sub("|".join(map(re.escape, self._hidden)), "", text)

    def _start(self, grammar: Grammar, ask: Ask, prompt: str) -> str:
        answers = [] if ask.schema is None or ask.required else [grammar.json(ask.schema)]
        space = SPACE if self._thinking else ""
        if self._syntax and ask.tools:
            calls = _calls(grammar, self._syntax, ask)
            if ask.required or ask.schema is not None:
                answers.append(f"{either(map(grammar.literal, self._openers))} {calls}")
            else:
                opened = either(grammar.through(mark, without=self._openers) for mark in self._openers)
                answers, space = [grammar.text(self._openers), f"{opened} {calls}"], ""
        answer = grammar.rule(f"{space} {either(answers)}")
        if not self._thinking or prompt.rstrip().endswith(self._thinking.close):
            return answer
        thought = grammar.through(self._thinking.close)
        if prompt.rstrip().endswith(self._thinking.open):
            return f"{thought} {answer}"
        return f"({SPACE} {grammar.literal(self._thinking.open)} {thought})? {answer}"


def _calls(grammar: Grammar, syntax: Syntax, ask: Ask) -> str:
    """What follows the first opening mark."""
    literal = grammar.literal
    call_id = f"({literal(syntax.id_mark)} /[A-Za-z0-9]{{9}}/)?" if syntax.id_mark else ""
    options = []
    for tool in ask.tools:
        name = syntax.before + tool.name
        head = (
            f"{literal(name)} {call_id} {literal(syntax.middle)}"
            if call_id
            else literal(name + syntax.middle)
        )
        options.append(f"{head} {grammar.arguments(tool, syntax.tags)} {literal(syntax.after)}")
    call = grammar.rule(either(options))
    between = syntax.between if syntax.last else syntax.between + syntax.open + syntax.first
    more = f"({literal(between)} {call})*" if ask.parallel else ""
    return grammar.rule(f"{literal(syntax.first)} {call} {more} {literal(syntax.last)}")
