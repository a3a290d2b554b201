"""Finds the keywords of a schema that keep it from compiling, and takes them out."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from expertd.api.structured_output.validation import MAX_SECONDS

# llguidance refuses each of these, always or for some values. A schema keeps its shape without them.
_DISPENSABLE = frozenset(
    {"pattern", "format", "contentEncoding", "contentMediaType", "contentSchema", "multipleOf"}
    | {"uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"}
    | {"propertyNames", "patternProperties", "minProperties", "maxProperties", "unevaluatedProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "not", "if", "then", "else", "oneOf"}
)
_SELF_CONTAINED = ("pattern", "format", "uniqueItems", "propertyNames")  # common, and cheap to try alone
_NAMED_CHILDREN = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")


class Keyword(NamedTuple):
    """One use of a keyword."""

    name: str
    path: tuple[str, ...]  # the properties and definitions that lead to it
    node: dict[str, Any]  # the schema that holds it
    original: dict[str, Any]  # a shallow copy of that schema

    def drop(self) -> None:
        for key in self._removed:
            self.node.pop(key, None)
        self.node.update(self._substitute)

    def restore(self) -> None:
        for key in self._substitute:
            del self.node[key]
        self.node.update({key: self.original[key] for key in self._removed if key in self.original})

    @property
    def alone(self) -> dict[str, Any]:
        return {key: self.original[key] for key in ("type", self.name) if key in self.original}

    @property
    def _removed(self) -> tuple[str, ...]:
        """Without its patterns, a closed object would refuse the keys that they allowed."""
        return (self.name, "additionalProperties") if self.name == "patternProperties" else (self.name,)

    @property
    def _substitute(self) -> dict[str, Any]:
        value = self.original[self.name]
        if self.name == "oneOf" and "anyOf" not in self.original:
            return {"anyOf": value}
        if self.name == "not" and value == {} and "enum" not in self.original:  # zod's `undefined`
            return {"enum": []}
        return {}


def relax(schema: dict[str, Any], check: Callable[[dict[str, Any]], None]) -> list[Keyword]:
    """Drops keywords in place until `check` passes, and returns them. Its ValueError ends a hopeless search.

    All are dropped at first, and then restored by bisection, since some compile only in combination.
    """
    deadline = time.monotonic() + MAX_SECONDS

    def compiles(candidate: dict[str, Any]) -> bool:
        if time.monotonic() > deadline:
            return False  # what is still undecided stays dropped
        try:
            check(candidate)
        except ValueError:
            return False
        return True

    keywords = sorted(_keywords(schema), key=lambda one: one.name == "oneOf")  # its branches decide for it
    for keyword in keywords:
        keyword.drop()
    check(schema)
    dropped: list[Keyword] = []
    undecided: list[Keyword] = []
    for keyword in keywords:
        fails_alone = keyword.name in _SELF_CONTAINED and not compiles(keyword.alone)
        (dropped if fails_alone else undecided).append(keyword)
    groups = [undecided]
    while groups:
        group = groups.pop()
        for keyword in group:
            keyword.restore()
        if compiles(schema):
            continue
        for keyword in group:
            keyword.drop()
        if half := len(group) // 2:
            groups += [group[half:], group[:half]]
        else:
            dropped += group
    return dropped


def _keywords(schema: dict[str, Any]) -> Iterator[Keyword]:
    pending: list[tuple[Any, tuple[str, ...]]] = [(schema, ())]
    while pending:
        node, path = pending.pop()
        if isinstance(node, list):
            pending += [(child, path) for child in reversed(node)]
        elif isinstance(node, dict):
            yield from (Keyword(name, path, node, dict(node)) for name in node if name in _DISPENSABLE)
            pending += [(node[key], path) for key in _CHILDREN if key in node]
            for children in (node[key] for key in _NAMED_CHILDREN if isinstance(node.get(key), dict)):
                pending += [(child, (*path, name)) for name, child in reversed(children.items())]
