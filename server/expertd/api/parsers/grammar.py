"""Builds a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping

from expertd.api.parsers.events import ToolSpec
from expertd.api.parsers.json_text import dumps
from expertd.api.parsers.syntax import TOKEN, Tags
from expertd.api.structured_output import schemas
from expertd.api.structured_output.schemas import Schema
from expertd.api.structured_output.validation import MAX_CHARACTERS, check_grammar

ANYTHING = "/(?s:.*)/"
SPACE = r"/[ \n]{1,3}/?"
_IN_REGEX = {"/": r"\/", "\n": r"\n", "\\\n": r"\n"}
KEY = r"/[A-Za-z_][A-Za-z0-9_]{0,63}/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Grammar:
    """A grammar builder. Its methods return expressions, and record the rules that those need."""

    def __init__(self, added: Mapping[str, int]) -> None:
        self._added = added
        self._names: dict[tuple[str, str], str] = {}  # by prefix and definition
        self._size = 0
        self._declared = 0

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + body for (_, body), name in self._names.items())])

    def rule(self, body: str) -> str:
        return self._define("r", f": {body}")

    def terminal(self, body: str) -> str:
        return self._define("T", f": {body}")

    def declare(self) -> str:
        """Returns the name of a rule that can be used before `define` gives it a body."""
        self._declared += 1
        return f"d{self._declared}"

    def define(self, rule: str, body: str) -> None:
        self._grow(body)
        self._names[rule, f": {body}"] = rule

    def json(self, schema: Schema) -> str:
        return self.rule(schemas.json_rule(schema))

    def literal(self, text: str) -> str:
        """A marker is written as its token, if it has one."""
        parts = filter(None, TOKEN.split(text))
        return " ".join(f"<[{self._added[p]}]>" if self._is_token(p) else dumps(p) for p in parts)

    def text(self, without: Iterable[str], shape: str = ANYTHING) -> str:
        """Text that spells out none of these markers, since a parser would take that for the marker."""
        spelled = either(map(dumps, sorted(without)))
        return self.terminal(f"{shape} & ~({ANYTHING} {spelled} {ANYTHING})")

    def through(self, marker: str, shape: str = ANYTHING, *, without: Iterable[str] = ()) -> str:
        """Text up to and including a marker, which may have whitespace before it."""
        space, marker = marker.removesuffix(marker.lstrip()), marker.lstrip()
        text = self.text({marker, *without}, shape)
        if token := next(filter(self._is_token, TOKEN.findall(marker)), None):
            head, _, tail = marker.partition(token)
            text += f" {dumps(space + head)}" if space + head else ""
            return f"{self.terminal(text)} {self.literal(token + tail)}"
        return self._define("r", f"[lazy]: {text} {dumps(space + marker)}")

    def arguments(self, tool: ToolSpec, translate: "Callable[[Grammar, Schema], str] | None" = None) -> str:
        """`translate` gives the expression for arguments that are not JSON.

        A tool that is not strict loses the keywords that cannot be enforced. If that is not enough, as for an
        invalid schema, it takes any object.
        """
        try:
            schema = schemas.enforceable(schemas.arguments_schema(tool.parameters), strict=tool.strict)
            if translate:
                trial = Grammar({})
                check_grammar(trial.finish(translate(trial, schema)))
        except ValueError as error:
            if tool.strict:
                raise ValueError(f"the schema of the tool {tool.name} cannot be enforced: {error}") from error
            schema = schemas.ANY_OBJECT
        return translate(self, schema) if translate else self.json(schema)

    def tagged(self, root: Schema, *, tags: Tags) -> str:
        shapes = schemas.branches(root, root)
        if len(shapes) != 1 or "allOf" in shapes[0]:
            raise ValueError("this model's calls need one list of properties")
        (shape,) = shapes
        required = shape.get("required", [])
        listed = schemas.listed_properties(shape)
        if not listed and shape.get("additionalProperties") is not False:
            return f"({self.literal(tags.key)} {KEY} {self._tagged_value('', True, root, tags)})*"
        return " ".join(
            f"({self._tagged_value(tags.key + key, schema, root, tags)})" + ("" if key in required else "?")
            for key, schema in listed.items()
        )

    def _tagged_value(self, key: str, schema: object, root: Schema, tags: Tags) -> str:
        """Returns the expression for the text `key` and all that follows it, to the end of the argument."""
        close = tags.close.rstrip()
        before_string = self.literal(key + tags.value)
        before_json = self.literal(key + (tags.json_value or tags.value))
        options, strings = [], []
        for branch in schemas.branches(schema, root):
            kind = branch.get("type")
            if kind in ("string", None):
                strings.append(string_shape(branch))
            if kind == "string" or not (kind or tags.json_value):  # then a string covers any JSON too
                continue
            value = (
                constant(branch) if kind in ("boolean", "null") else self.json(_standing_alone(branch, root))
            )
            options.append(f"{before_json} {value} {self.literal(close)}")
        if not options and not strings:
            raise ValueError("an argument has too many alternatives, or none")
        if strings:
            options.append(f"{before_string} {self.through(close, either(strings))}")
        return f"{either(options)} {self.literal(tags.close.removeprefix(close))}"

    def _is_token(self, text: str) -> bool:
        return text in self._added and bool(TOKEN.fullmatch(text))

    def _define(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._grow(body)
        return self._names.setdefault((prefix, body), f"{prefix}{len(self._names)}")

    def _grow(self, body: str) -> None:
        self._size += len(body)
        if self._size > MAX_CHARACTERS:
            raise ValueError("the schemas make too large a grammar")


def constant(schema: Schema) -> str:
    """A boolean or null, in JSON's spelling or in Python's, since chat templates show the model both."""
    values = schema.get("enum", [True, False] if schema["type"] == "boolean" else [None])
    return either(dumps(spelling(value)) for value in values for spelling in (dumps, repr))


def string_shape(schema: Schema) -> str:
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
