"""The interface of a model family's chat format."""

import abc
import secrets
import string
from collections.abc import Mapping, Sequence

from expertd.api.parsers import history
from expertd.api.parsers.event_buffer import EventBuffer
from expertd.api.parsers.events import OutputSpec
from expertd.api.parsers.grammar import Grammar
from expertd.api.parsers.scanner import OutputParser, Reader, Scanner
from expertd.api.structured_output.schemas import check_schema

_ID_CHARACTERS = string.ascii_letters + string.digits


class ChatFormat(abc.ABC):
    has_tools: bool
    markers: frozenset[str]  # the added tokens that a parser must see, special or not

    def __init__(self, name: str, added: Mapping[str, int], transforms: Sequence[history.Transform]) -> None:
        self.name, self._added, self._transforms = name, added, transforms

    def parser(self, spec: OutputSpec, prompt: str) -> OutputParser:
        """`prompt` is the rendered text that the answer continues."""
        scanner, output = Scanner(), EventBuffer(parallel=spec.parallel)
        return OutputParser(scanner, self._read(scanner, output, spec, prompt), output.drain)

    def grammar(self, spec: OutputSpec, prompt: str) -> str:
        """Returns a Lark grammar, empty for unconstrained output. Raises ValueError if there can be none."""
        if spec.tools and not self.has_tools:
            raise ValueError("this model's chat template has no known way to call tools")
        if spec.required and not spec.tools:
            raise ValueError("a call is required, but there are no tools")
        if not spec.constrained:
            return ""
        if spec.schema is not None:
            check_schema(spec.schema)
        grammar = Grammar(self._added)
        return grammar.finish(self._start_rule(grammar, spec, prompt))

    def adapt(
        self, messages: list[history.MessageDict], tools: history.Tools = ()
    ) -> list[history.MessageDict]:
        """Copies the messages for the chat template, adding the tool instructions that it lacks."""
        messages = [
            {key: value for key, value in message.items() if value not in (None, [])} for message in messages
        ]
        for transform in self._transforms:
            messages = transform(messages, tools)
        return messages

    def call_id(self) -> str:
        short = history.shorten_ids in self._transforms
        prefix, length = ("", history.MISTRAL_ID_LENGTH) if short else ("call_", 24)
        return prefix + "".join(secrets.choice(_ID_CHARACTERS) for _ in range(length))

    @abc.abstractmethod
    def _read(self, scanner: Scanner, output: EventBuffer, spec: OutputSpec, prompt: str) -> Reader[None]: ...

    @abc.abstractmethod
    def _start_rule(self, grammar: Grammar, spec: OutputSpec, prompt: str) -> str:
        """Returns the grammar's expression for a whole answer."""
