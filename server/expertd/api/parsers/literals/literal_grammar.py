"""Translates a tool's schema into a grammar for arguments that are written as literals."""

import json
from collections.abc import Callable
from typing import Any

from expertd.api.parsers.grammar import KEY, Grammar, constant, either, string_shape
from expertd.api.parsers.json_text import dumps
from expertd.api.parsers.literals.spelling import spell, spell_key
from expertd.api.parsers.syntax import Literals
from expertd.api.structured_output import schemas
from expertd.api.structured_output.schemas import Schema

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_OF_NUMBERS = ("type", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OF_STRINGS = ("type", "enum", "pattern", "format", "minLength", "maxLength")
_UNENFORCED = {"allOf", "patternProperties", "minProperties", "maxProperties"}
_SINGLE_QUOTED = r"""/'([^'\\]|\\[\\'"nrt])*'/"""


def literal_arguments(grammar: Grammar, root: Schema, *, literals: Literals, strict: bool) -> str:
    return _Translator(grammar, root, literals, strict=strict).arguments()


class _Translator:
    """Each distinct schema gets one rule, which is defined later, so that a schema may refer to itself."""

    def __init__(self, grammar: Grammar, root: Schema, literals: Literals, *, strict: bool) -> None:
        self._grammar, self._root, self._literals, self._strict = grammar, root, literals, strict
        self._separator = grammar.literal(literals.separator)
        self._rules: dict[str, str] = {}  # by the schema's JSON
        self._pending: list[tuple[str, Any, str]] = []  # a rule, its schema and the property that needs it

    def arguments(self) -> str:
        literal, literals = self._grammar.literal, self._literals
        shapes = [
            self._members(shape, lambda key: dumps(key + literals.assign), f"{KEY} {dumps(literals.assign)}")
            for shape in self._branches(self._root, "the arguments")
        ]
        while self._pending:
            rule, schema, name = self._pending.pop()
            options = [
                self._typed(branch | {"type": kind}, name)
                for branch in self._branches(schema, f"the property {name!r}")
                for kind in ([branch["type"]] if "type" in branch else _TYPES)
            ]
            self._grammar.define(rule, either(options))
        return either(f"{literal(literals.open)} {shape} {literal(literals.close)}" for shape in shapes)

    def _branches(self, schema: Any, subject: str) -> list[Schema]:
        if not (found := schemas.branches(schema, self._root)):
            raise ValueError(f"{subject}: there are too many alternatives, or none")
        if self._strict and (unenforced := _UNENFORCED & {keyword for each in found for keyword in each}):
            raise ValueError(f"{subject}: {min(unenforced)} is not supported in this model's calls")
        return found

    def _value(self, schema: Any, name: str) -> str:
        if (key := json.dumps(schema)) not in self._rules:
            self._rules[key] = self._grammar.declare()
            self._pending.append((self._rules[key], schema, name))
        return self._rules[key]

    def _typed(self, schema: Schema, name: str) -> str:
        kind = schema["type"]
        if kind == "string":
            return self._string({key: schema[key] for key in _OF_STRINGS if key in schema})
        if kind in ("number", "integer"):
            return self._grammar.json({key: schema[key] for key in _OF_NUMBERS if key in schema})
        if kind in ("boolean", "null"):
            return constant(schema)
        if "enum" in schema:
            return either(self._grammar.literal(spell(value, self._literals)) for value in schema["enum"])
        if kind == "array":
            return f'"[" {self._items(schema, name)} "]"'
        any_key = f'{KEY} ":"' if self._literals.quote else f'{self._string({"type": "string"})} ": "'
        return f'"{{" {self._members(schema, self._nested_key, any_key)} "}}"'

    def _string(self, schema: Schema) -> str:
        grammar = self._grammar
        if quote := self._literals.quote:
            return f"{grammar.literal(quote)} {grammar.through(quote, string_shape(schema))}"
        options = [grammar.json(schema)]
        if schema.keys() == {"type"}:
            options.append(_SINGLE_QUOTED)
        elif "format" not in schema:
            unescaped = grammar.text(("'", "\\"), string_shape(schema))
            options.append(grammar.terminal(f'''"'" {unescaped} "'"'''))  # so that a quote is no dead end
        return either(options)

    def _nested_key(self, key: str) -> str:
        spellings = {spell_key(key, self._literals)} | (set() if self._literals.quote else {f"{key!r}: "})
        return either(map(dumps, sorted(spellings)))

    def _items(self, schema: Schema, name: str) -> str:
        """A tuple is always written in full."""
        prefix, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # as drafts before 2020 write a tuple
            prefix, rest = rest, schema.get("additionalItems", True)
        most = len(prefix) if rest is False else schema.get("maxItems")
        least = schema.get("minItems", 0)
        if most == 0:
            return ""
        leading = [self._value(item, name) for item in prefix[:most] or [rest]]
        items = f" {self._separator} ".join(leading)
        if most is None or most > len(leading):
            counts = f"{max(least - len(leading), 0)},{'' if most is None else most - len(leading)}"
            items += f" ({self._separator} {self._value(rest, name)}){{{counts}}}"
        return items if least or prefix else f"({items})?"

    def _members(self, schema: Schema, key_rule: Callable[[str], str], any_key: str) -> str:
        required, listed = schema.get("required", []), schemas.listed_properties(schema)
        if not listed:
            if (others := schema.get("additionalProperties", True)) is False:
                return ""
            member = f"{any_key} {self._value(others, '*')}"
            return f"({member} ({self._separator} {member})*)?"
        keys = sorted(listed, key=str.lower) if self._literals.sorts_keys else list(listed)
        starts: list[str] = []  # one for each member that may come first
        later = ""
        for key in reversed(keys):
            member = f"{key_rule(key)} {self._value(listed[key], key)}"
            starts = [f"{member} {later}", *([] if key in required else starts)]
            later = self._grammar.rule(
                f"({self._separator} {member}){'' if key in required else '?'} {later}"
            )
        return either(starts) + ("" if required else "?")
