"""The bodies of requests. Null means unset, and a parameter that we cannot honour is refused."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_MOST_PROMPTS, _MOST_CHOICES, _MOST_STOPS, _MOST_LOGPROBS = 2048, 128, 64, 20


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("must be a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair, which is not text") from None
    return value


def _content(value: Any) -> str:
    if isinstance(value, str):
        return _text(value)
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise ValueError("must be a string or a list of parts")
    for part in value:
        if part.get("type") not in ("text", "refusal"):
            raise ValueError(
                f"a part of type {part.get('type')!r} is not supported; the model reads only text"
            )
        if not isinstance(part.get(part["type"]), str):
            raise ValueError(f"a {part['type']} part needs a string named {part['type']}")
    return _text("\n".join(part[part["type"]] for part in value))


def _prompts(value: Any) -> list[str | list[int]]:
    def is_ids(item: Any) -> bool:
        return isinstance(item, list) and all(type(token) is int for token in item)

    prompts = [value] if isinstance(value, str) or is_ids(value) else value
    if not isinstance(prompts, list) or not all(isinstance(item, str) or is_ids(item) for item in prompts):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return [_text(item) if isinstance(item, str) else item for item in prompts]


def _stops(value: Any) -> Any:
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


Text = Annotated[str, BeforeValidator(_text)]
Count = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    # Fields that cannot change the answer: whatever their value, or at these values.
    bookkeeping: ClassVar[frozenset[str]] = frozenset()
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            name: value
            for name, value in body.items()
            if value is not None and name not in cls.bookkeeping and value not in cls.neutral.get(name, ())
        }


class StreamOptions(Body):
    bookkeeping = frozenset({"include_obfuscation"})
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class GenerationBody(Body):
    bookkeeping = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "cache_prompt"}
        | {"prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls", "prediction"}
    )
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "min_p": (0,),
        "logit_bias": ({},),
        "best_of": (1,),
        "suffix": ("",),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
    }

    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=_MOST_CHOICES)] = 1
    stop: Annotated[list[Text], Field(max_length=_MOST_STOPS), BeforeValidator(_stops)] = []
    ignore_eos: bool = False
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Message(Body):
    bookkeeping = frozenset({"annotations", "refusal"})
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_content)] | None = None
    name: Text | None = None

    @model_validator(mode="after")
    def _needs_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")
        return self


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0


class CompletionBody(GenerationBody):
    prompt: Annotated[list[str | list[int]], Field(max_length=_MOST_PROMPTS), BeforeValidator(_prompts)]
    logprobs: TopCount | None = None
    echo: bool = False
