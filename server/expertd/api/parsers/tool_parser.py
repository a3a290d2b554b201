"""The tool parser: streams the tool calls that follow an opening marker."""

import functools
import re
from typing import Any

from expertd.api.parsers.event_buffer import EventBuffer
from expertd.api.parsers.events import ToolSpec
from expertd.api.parsers.json_text import (
    INVALID,
    PYTHON_CONSTANTS,
    dumps,
    escape,
    loads,
    loads_python,
    read_text,
    read_value,
)
from expertd.api.parsers.literals.transcoder import LiteralTranscoder
from expertd.api.parsers.scanner import Reader, Scanner, discard
from expertd.api.parsers.syntax import MARKER, Tags, ToolCallSyntax
from expertd.api.structured_output import schemas

_NAME = re.compile(r"[^\s<>\[\]{}(\"]*")
_INDEX = re.compile(r":\d+$")


class ToolCallParser:
    """A call is announced once it names a tool on offer. Until then the scanner records it."""

    def __init__(
        self, scanner: Scanner, output: EventBuffer, syntax: ToolCallSyntax, tools: tuple[ToolSpec, ...]
    ) -> None:
        self._scanner, self._output, self._syntax = scanner, output, syntax
        self._tools = {tool.name: tool for tool in tools}

    def read(self, opener: str) -> Reader[str]:
        """Parses calls, and returns any text that turned out not to be one."""
        scanner, syntax = self._scanner, self._syntax
        scanner.record()
        if opener != syntax.unopened:  # that is part of the call
            scanner.advance(len(opener))
        yield from scanner.skip_space()
        if not (yield from scanner.sees(syntax.open)):  # which may begin as a list does
            yield from self._literal(syntax.first)
        while (yield from self._object_call() if syntax.in_object else self._named_call()):
            yield from self._closing(syntax.after.removeprefix("}"))
            if not syntax.last:
                break
            yield from self._closing(syntax.between)
            if (yield from self._closing(syntax.last)):
                yield from self._closing(opener.replace("<", "</") if opener in syntax.aliases else "")
                break
            scanner.record()
        return scanner.stop_recording()

    def _literal(self, text: str) -> Reader[bool]:
        for word in _words(text):
            yield from self._scanner.skip_space()
            if not (yield from self._scanner.take(word)):
                return False
        return True

    def _closing(self, text: str) -> Reader[bool]:
        """Consumes as much of `text` as is present, and returns whether any was."""
        found = False
        for word in _words(text):
            yield from self._scanner.skip_space()
            found |= yield from self._scanner.take(word, or_truncated=True)
        return found

    def _next(self) -> Reader[str]:
        yield from self._scanner.skip_space()
        return (yield from self._scanner.peek())

    def _name(self) -> Reader[str]:
        pieces: list[str] = []
        yield from self._scanner.skip_space()
        yield from self._scanner.run(_NAME, pieces.append)
        return "".join(pieces)

    def _announce(self, name: str) -> None:
        self._scanner.stop_recording()
        self._output.call(name)

    def _named_call(self) -> Reader[bool]:
        syntax = self._syntax
        if not (yield from self._literal(syntax.before)):
            return False
        name = yield from self._name()
        if syntax.numbered:
            name = _INDEX.sub("", name)
        if name not in self._tools:
            return False
        if syntax.id_marker and (yield from self._literal(syntax.id_marker)):
            yield from self._name()
        if not (yield from self._literal(syntax.middle)):
            return False
        if (yield from self._next()) != syntax.arguments_start:
            return False
        self._announce(name)
        if syntax.tags:
            yield from self._tagged_arguments(syntax.tags, self._tools[name].parameters)
        elif syntax.literals:
            yield from LiteralTranscoder(self._scanner, syntax.literals).arguments(self._output.arguments)
        else:
            yield from read_value(self._scanner, self._output.arguments)
        return True

    def _object_call(self) -> Reader[bool]:
        if not (yield from self._literal("{")):
            return False
        name, arguments, announced = "", "{}", False
        while (yield from self._next()) == '"':
            key = loads((yield from read_text(self._scanner)))
            if not (yield from self._literal(":")):
                return announced
            first = yield from self._next()
            if announced or key not in ("name", "arguments", "parameters"):
                yield from read_value(self._scanner, discard)
            elif key == "name":
                name = loads((yield from read_text(self._scanner)))
                if not isinstance(name, str) or name not in self._tools:
                    return False
            elif name and first == "{":
                self._announce(name)
                announced = True
                yield from read_value(self._scanner, self._output.arguments)
            elif not (arguments := _object_text((yield from read_text(self._scanner)))):
                return False
            yield from self._literal(",")
        if (yield from self._literal("}")) and name and not announced:
            self._announce(name)
            self._output.arguments(arguments)
            return True
        return announced

    def _tagged_arguments(self, tags: Tags, schema: schemas.Schema) -> Reader[None]:
        scanner, write = self._scanner, self._output.arguments
        listed = schemas.properties(schema)
        separator = ""
        key_end = _words(tags.value)[0]
        write("{")
        while (yield from self._closing(tags.key)):
            pieces: list[str] = []
            if not (yield from scanner.until((key_end,), pieces.append)):
                return
            scanner.advance(len(key_end))
            key = "".join(pieces).strip()
            types = yield from self._value_start(tags, schemas.types(listed.get(key), schema))
            write(f"{separator}{dumps(key)}: ")
            if not (yield from self._tagged_value(tags, types)):
                return
            separator = ", "
        if (yield from scanner.peek()):
            write("}")

    def _value_start(self, tags: Tags, types: set[str]) -> Reader[set[str]]:
        """Reads from a key to its value, and returns those of `types` that remain possible."""
        found = yield from self._closing("".join(_words(tags.value)[1:]))
        if tags.value.endswith("\n"):
            yield from self._scanner.take("\n")
        if not tags.json_value:
            return types
        if found:
            return {"string"} if not types or "string" in types else types
        if (yield from self._closing("".join(_words(tags.json_value)[1:]))):
            return types - {"string"} or types
        yield from self._scanner.take(">")
        return types

    def _tagged_value(self, tags: Tags, types: set[str]) -> Reader[bool]:
        """False if the text ends first. Only a value that must be a string can be passed on as it comes."""
        scanner, write = self._scanner, self._output.arguments
        ends = (tags.close.rstrip(), tags.close.strip())
        if types == {"string"}:
            write('"')
            end = yield from scanner.until(ends, lambda text: write(escape(text)))
            write('"' if end else "")
        else:
            pieces: list[str] = []
            scanner.record()  # `pieces` has repairs for JSON, which would damage a Python literal
            if types and "string" not in types and (yield from self._next()) in ("{", "["):
                yield from read_value(scanner, pieces.append)
            end = yield from scanner.until(ends, pieces.append)
            raw = scanner.stop_recording()
            write(dumps(_typed("".join(pieces), raw, types)) if end else "")
        scanner.advance(len(end))
        return bool(end)


@functools.cache
def _words(text: str) -> tuple[str, ...]:
    return tuple(word for part in MARKER.split(text) for word in part.split())


def _object_text(text: str) -> str:
    """The JSON of arguments that may have been quoted once more, or be null. Empty if they are no object."""
    value = loads(text)
    if isinstance(value, str):
        text, value = value, loads(value)
    return text if isinstance(value, dict) else "{}" if value is None else ""


def _typed(text: str, raw: str, types: set[str]) -> Any:
    value = loads(PYTHON_CONSTANTS.get(text.strip(), text) if types else text)
    if value is INVALID and types & {"array", "object"}:  # as Qwen3 Coder's first template showed them
        value = loads_python(raw)
    if value is INVALID or isinstance(value, str):
        return text
    kind = schemas.type_of(value)
    fits = kind in types or (kind == "integer" and "number" in types)
    return value if fits or "string" not in types else text
