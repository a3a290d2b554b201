"""What the front end asks of a family."""

import abc
import secrets
import string
from collections.abc import Mapping, Sequence

from expertd.api.parsers import history
from expertd.api.parsers.events import Ask
from expertd.api.parsers.grammar import Grammar
from expertd.api.parsers.output import Output
from expertd.api.parsers.scanner import Parser, Reader, Scanner
from expertd.api.structured_output.schemas import check_schema

_ID_CHARACTERS = string.ascii_letters + string.digits


class Format(abc.ABC):
    has_tools: bool
    marks: frozenset[str]  # the added tokens that a parser must see, special or not

    def __init__(self, name: str, added: Mapping[str, int], steps: Sequence[history.Step]) -> None:
        self.name, self._added, self._steps = name, added, steps

    def parser(self, ask: Ask, prompt: str) -> Parser:
        """`prompt` is the rendered text that the answer continues."""
        scanner, output = Scanner(), Output(parallel=ask.parallel)
        return Parser(scanner, self._read(scanner, output, ask, prompt), output.drain)

    def grammar(self, ask: Ask, prompt: str) -> str:
        """Lark for llguidance, or nothing for a free answer. Raises ValueError if it is impossible."""
        if ask.tools and not self.has_tools:
            raise ValueError("this model's chat template has no known way to call tools")
        if ask.required and not ask.tools:
            raise ValueError("a call is required, but there are no tools")
        if not ask.constrained:
            return ""
        if ask.schema is not None:
            check_schema(ask.schema)
        grammar = Grammar(self._added)
        return grammar.finish(self._start(grammar, ask, prompt))

    def adapt(self, messages: list[history.Message], tools: history.Tools = ()) -> list[history.Message]:
        """A copy for the chat template. Given the template's `tools`, it says what the template would not."""
        messages = [
            {key: value for key, value in message.items() if value not in (None, [])} for message in messages
        ]
        for step in self._steps:
            messages = step(messages, tools)
        return messages

    def call_id(self) -> str:
        prefix, length = (
            ("", history.MISTRAL_ID_LENGTH) if history.shorten_ids in self._steps else ("call_", 24)
        )
        return prefix + "".join(secrets.choice(_ID_CHARACTERS) for _ in range(length))

    @abc.abstractmethod
    def _read(self, scanner: Scanner, output: Output, ask: Ask, prompt: str) -> Reader[None]: ...

    @abc.abstractmethod
    def _start(self, grammar: Grammar, ask: Ask, prompt: str) -> str:
        """The expression for a whole answer."""
