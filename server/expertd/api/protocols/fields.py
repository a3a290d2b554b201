"""What the protocols' bodies share. Null means unset."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from expertd.api.generation.conversation import Function, ResponseSchema, ToolChoice
from expertd.api.http.errors import ApiError
from expertd.api.http.json_limits import MAX_CHARACTERS, measure
from expertd.api.http.transport import Json
from expertd.api.protocols.parts import part_text

_MAX_STOPS, _MAX_LOGPROBS = 64, 20
_SMALL_BYTES = 1 << 20
MAX_MESSAGES, MAX_TOOLS = 16384, 512
NoopValues = dict[str, tuple[Any, ...]]


def as_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("must be a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair, which is not text") from None
    return value


def _joined(value: Any) -> str:
    if isinstance(value, str):
        return as_text(value)
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise ValueError("must be a string or a list of parts")
    return as_text("\n".join(map(part_text, value)))


def _stops(value: Any) -> Any:
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def small(value: Any) -> Any:
    """Goes before the validation of a mapping, which would make an error for every entry."""
    if measure(value).memory > _SMALL_BYTES:
        raise ValueError("is too large")
    return value


def qualified(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class ToolSelection(NamedTuple):
    choice: ToolChoice = ToolChoice()
    allowed: frozenset[str] | None = None  # None: all

    def among(self, functions: Sequence[Function]) -> list[Function]:
        return [one for one in functions if self.allowed is None or one.name in self.allowed]


def _tool_name(value: Any) -> str | None:
    if not isinstance(value, dict) or value.get("type") not in ("function", "custom"):
        return None
    named = value.get("function", value)
    if not isinstance(named, dict) or not isinstance(named.get("name"), str):
        return None
    return qualified(str(named.get("namespace") or ""), named["name"])[:300]


def _tool_choice(value: Any) -> ToolSelection:
    """Parses `tool_choice` in the format of chat completions or of responses."""
    if value in ("auto", "none", "required"):
        return ToolSelection(ToolChoice(value))
    if name := _tool_name(value):
        return ToolSelection(ToolChoice("required", name))
    if isinstance(value, dict) and value.get("type") == "allowed_tools":
        match value.get("allowed_tools", value):
            case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
                return ToolSelection(ToolChoice(mode), frozenset(filter(None, map(_tool_name, tools))))
    raise ValueError("must be auto, none, required, or an object that names a function or the allowed tools")


Text = Annotated[str, BeforeValidator(as_text)]
Parts = Annotated[str, BeforeValidator(_joined, json_schema_input_type=str | list[Json])]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
Count = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)]
StopStrings = Annotated[list[Text], Field(max_length=_MAX_STOPS, fail_fast=True), BeforeValidator(_stops)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
OpenAIToolChoice = Annotated[
    ToolSelection,
    BeforeValidator(_tool_choice, json_schema_input_type=Literal["auto", "none", "required"] | Json),
    Field(default_factory=ToolSelection),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    # Fields that cannot change the answer, whatever their value.
    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    # Fields that change nothing at these values. One that the body does not declare is refused at any other.
    noop_values: ClassVar[NoopValues] = {}
    # Other servers' names for a field. Its own name wins.
    synonyms: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: value for name, value in body.items() if value is not None}
        for synonym in cls.synonyms.keys() & given.keys():
            given.setdefault(cls.synonyms[synonym], given.pop(synonym))
        return {
            name: value
            for name, value in given.items()
            if name not in cls.ignored_fields and value not in cls.noop_values.get(name, ())
        }

    @model_validator(mode="after")
    def _drop_unknown_values(self) -> Self:
        if self.model_extra:
            self.model_extra.update(dict.fromkeys(self.model_extra))
        return self

    def check_size(self) -> int:
        """Returns its memory in bytes. Raises if it has too much text, which each later step would copy."""
        extents = {name: measure(value) for name, value in vars(self).items() if value}
        if sum(extent.characters for extent in extents.values()) > MAX_CHARACTERS:
            param = max(extents, key=lambda name: extents[name].characters)
            problem = f"a request may have at most {MAX_CHARACTERS:,} characters of text"
            raise ApiError(400, f"prompt is too long: {param}: {problem}", param, "context_length_exceeded")
        return sum(extent.memory for extent in extents.values()) + measure(self.model_extra).memory

    def undeclared(self, path: str = "") -> Iterator[tuple[str, tuple[Any, ...] | None]]:
        """Yields the path of each undeclared field at any depth, and its no-op values if it is known."""
        for name in self.model_extra or ():
            yield path + name, self.noop_values.get(name)
        for name, value in vars(self).items():
            if isinstance(value, Body):
                yield from value.undeclared(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], Body):
                for index, item in enumerate(value):
                    yield from item.undeclared(f"{path}{name}[{index}].")

    def require(self, *names: str) -> None:
        """Raises if a field is unset. Validators use it where `type` decides which are required."""
        if missing := [name for name in names if getattr(self, name) is None]:
            raise ValueError(f"{missing[0]} is required")


OPENAI_IGNORED = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "cache_prompt", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)


class FunctionBody(Body):
    name: Name
    description: Text | None = None
    parameters: Json | None = None
    strict: bool = False

    def function(self) -> Function:
        return Function(self.name, self.description, self.parameters, self.strict)


class ReasoningOptions(Body):
    ignored_fields = frozenset({"summary", "generate_summary"})

    effort: Effort | None = None
    enabled: bool = True  # OpenRouter's

    @property
    def level(self) -> str | None:
        return self.effort if self.enabled else "none"


class TextFormat(Body):
    """Chat nests its schema one level deeper than the other protocols do."""

    ignored_fields = frozenset({"name", "description"})

    type: Literal["text", "json_object", "json_schema"]
    content: Json | None = Field(None, alias="schema")
    json_schema: Json | None = None
    strict: bool = False

    def response_schema(self, param: str) -> ResponseSchema | None:
        if self.type == "text":
            return None
        given = (self.json_schema or {}).get("schema", self.content)
        strict = self.strict or (self.json_schema or {}).get("strict") is True
        return ResponseSchema({"type": "object"} if given is None else given, param, strict)

    @model_validator(mode="after")
    def _has_its_schema(self) -> "TextFormat":
        given = (self.json_schema or {}).get("schema", self.content)
        if not isinstance(given, dict) and (given is not None or self.type == "json_schema"):
            raise ValueError("needs a schema, as an object")
        return self
