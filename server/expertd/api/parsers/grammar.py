"""Builds a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from expertd.api.parsers.events import ToolSpec
from expertd.api.parsers.json_text import dumps
from expertd.api.parsers.syntax import MARKER, Tags
from expertd.api.structured_output import schemas
from expertd.api.structured_output.schemas import Schema
from expertd.api.structured_output.validation import MAX_CHARACTERS, check_grammar

ANYTHING = "/(?s:.*)/"
SPACE = r"/[ \n]{1,2}/?"
_IN_REGEX = {"/": r"\/", "\n": r"\n", "\\\n": r"\n"}
_KEY = r"/[A-Za-z_][A-Za-z0-9_]{0,63}/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Grammar:
    """A grammar builder. Its methods return expressions, and record the rules that those need."""

    def __init__(self, added: Mapping[str, int]) -> None:
        self._added = added
        self._names: dict[tuple[str, str], str] = {}  # by prefix and definition
        self._size = 0

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + body for (_, body), name in self._names.items())])

    def rule(self, body: str) -> str:
        return self._define("r", f": {body}")

    def json(self, schema: Schema) -> str:
        return self.rule(schemas.json_rule(schema))

    def literal(self, text: str) -> str:
        """A marker is written as its token, if it has one."""
        parts = filter(None, MARKER.split(text))
        return " ".join(f"<[{self._added[p]}]>" if self._is_token(p) else dumps(p) for p in parts)

    def text(self, without: Iterable[str], shape: str = ANYTHING) -> str:
        """Text that spells out none of these markers, since a parser would take that for the marker."""
        spelled = either(map(dumps, sorted(without)))
        return self._define("T", f": {shape} & ~({ANYTHING} {spelled} {ANYTHING})")

    def through(self, marker: str, shape: str = ANYTHING, *, without: Iterable[str] = ()) -> str:
        """Text up to and including a marker, which may have whitespace before it."""
        space, marker = marker.removesuffix(marker.lstrip()), marker.lstrip()
        text = self.text({marker, *without}, shape) + (f" {dumps(space)}" if space else "")
        if self._is_token(marker):
            return f"{self._define('T', f': {text}')} {self.literal(marker)}"
        return self._define("r", f"[lazy]: {text} {dumps(marker)}")

    def arguments(self, tool: ToolSpec, tags: Tags | None = None) -> str:
        """A tool that is not strict takes any object if its schema cannot be enforced."""
        try:
            schema = schemas.arguments_schema(tool.parameters)
            schemas.check_schema(schema)
            if tags:
                trial = Grammar({})
                check_grammar(trial.finish(trial._tagged(schema, tags)))
        except ValueError as error:
            if tool.strict:
                raise ValueError(f"the schema of the tool {tool.name} cannot be enforced: {error}") from error
            schema = schemas.ANY_OBJECT
        return self._tagged(schema, tags) if tags else self.json(schema)

    def _tagged(self, root: Schema, tags: Tags) -> str:
        shapes = schemas.branches(root, root)
        if len(shapes) != 1 or "allOf" in shapes[0]:
            raise ValueError("this model's calls need one list of properties")
        (shape,) = shapes
        required = shape.get("required", [])
        listed = dict.fromkeys(required, True) | shape.get("properties", {})
        if not listed and shape.get("additionalProperties") is not False:
            key = f"{self.literal(tags.key)} {_KEY} {self.literal(tags.value)}"
            return f"({key} {self._tagged_value(True, root, tags)})*"
        return " ".join(
            f"({self.literal(tags.key + key + tags.value)} {self._tagged_value(schema, root, tags)})"
            + ("" if key in required else "?")
            for key, schema in listed.items()
            if schema is not False
        )

    def _tagged_value(self, schema: object, root: Schema, tags: Tags) -> str:
        close = tags.close.rstrip()
        options, strings = [], []
        for branch in schemas.branches(schema, root):
            if branch.get("type", "string") == "string":
                strings.append(_string_shape(branch))
            else:
                options.append(f"{self.json(_standing_alone(branch, root))} {self.literal(close)}")
        if not options and not strings:
            raise ValueError("an argument has too many alternatives, or none")
        if strings:
            options.append(self.through(close, either(strings)))
        return f"{either(options)} {self.literal(tags.close.removeprefix(close))}"

    def _is_token(self, text: str) -> bool:
        return text in self._added and bool(MARKER.fullmatch(text))

    def _define(self, prefix: str, body: str) -> str:
        self._size += 0 if (prefix, body) in self._names else len(body)
        if self._size > MAX_CHARACTERS:
            raise ValueError("the schemas make too large a grammar")
        return self._names.setdefault((prefix, body), f"{prefix}{len(self._names)}")


def _string_shape(schema: Schema) -> str:
    """A string without quotes or escapes."""
    if "enum" in schema:
        return either(map(dumps, schema["enum"]))
    shape = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    if pattern := schema.get("pattern"):
        atoms = re.findall(r"\\.|.", pattern, re.DOTALL)
        start = "" if atoms[0] == "^" and atoms.pop(0) else "(?s:.*)"
        end = "" if atoms[-1:] == ["$"] and atoms.pop() else "(?s:.*)"
        shape += f" & /{start}(?:{''.join(_IN_REGEX.get(atom, atom) for atom in atoms)}){end}/"
    return f"({shape})"


def _standing_alone(part: Schema, root: Schema) -> Schema:
    """A part of a schema, with the whole beside it for its references to point into."""
    if '"$ref"' not in json.dumps(part):
        return part
    whole = json.dumps(part | {"$defs": {"root": root}})
    return dict(json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root')))
