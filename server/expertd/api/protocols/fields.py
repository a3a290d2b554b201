"""What the protocols' bodies share. Null means unset, and a parameter that we cannot honour is refused."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from expertd.api.generation.conversation import Function, ResponseSchema, ToolChoice
from expertd.api.http.transport import Json

_MAX_STOPS, _MAX_LOGPROBS = 64, 20
MAX_MESSAGES, MAX_TOOLS = 16384, 512
_TEXT_PARTS = {"refusal": "refusal"} | dict.fromkeys(
    ("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"
)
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
    texts = []
    for part in value:
        if not (key := _TEXT_PARTS.get(kind := str(part.get("type")))):
            raise ValueError(f"a part of type {kind[:40]!r} is not supported; the model reads only text")
        if not isinstance(part.get(key), str):
            raise ValueError(f"a {kind} part needs a string named {key}")
        texts.append(part[key])
    return as_text("\n".join(texts))


def _stops(value: Any) -> Any:
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _tool_choice(value: Any) -> ToolChoice:
    """Parses `tool_choice` in the format of chat completions or of responses."""
    if value in ("auto", "none", "required"):
        return ToolChoice(value)
    if isinstance(value, dict) and value.get("type") == "function":
        named = value.get("function", value)
        if isinstance(named, dict) and isinstance(named.get("name"), str):
            return ToolChoice("required", named["name"][:200])
    raise ValueError("must be auto, none, required, or an object of type function that names one")


Text = Annotated[str, BeforeValidator(as_text)]
Parts = Annotated[str, BeforeValidator(_joined, json_schema_input_type=str | list[Json])]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
Count = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)]
StopStrings = Annotated[list[Text], Field(max_length=_MAX_STOPS), BeforeValidator(_stops)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
OpenAIToolChoice = Annotated[
    ToolChoice,
    BeforeValidator(_tool_choice, json_schema_input_type=Literal["auto", "none", "required"] | Json),
    Field(default_factory=ToolChoice),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    # Fields that cannot change the answer: whatever their value, or at these values.
    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    noop_values: ClassVar[NoopValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            name: value
            for name, value in body.items()
            if value is not None
            and name not in cls.ignored_fields
            and value not in cls.noop_values.get(name, ())
        }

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


class TextFormat(Body):
    """Chat nests its schema one level deeper than the other protocols do."""

    ignored_fields = frozenset({"name", "description", "strict"})  # every schema is followed strictly

    type: Literal["text", "json_object", "json_schema"]
    content: Json | None = Field(None, alias="schema")
    json_schema: Json | None = None

    def response_schema(self, param: str) -> ResponseSchema | None:
        if self.type == "text":
            return None
        given = (self.json_schema or {}).get("schema", self.content)
        return ResponseSchema({"type": "object"} if given is None else given, param)

    @model_validator(mode="after")
    def _has_its_schema(self) -> "TextFormat":
        given = (self.json_schema or {}).get("schema", self.content)
        if not isinstance(given, dict) and (given is not None or self.type == "json_schema"):
            raise ValueError("needs a schema, as an object")
        return self
