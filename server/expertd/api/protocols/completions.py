"""The body and the response of /v1/completions."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from expertd.api.generation.output_processor import Delta, Token
from expertd.api.generation.request import GenerationRequest, Prompt, check_prompt, too_long
from expertd.api.generation.tokenizer import Tokenizer, TooLong
from expertd.api.http.errors import invalid
from expertd.api.http.json_limits import MAX_CHARACTERS
from expertd.api.http.transport import Json, LazyArray
from expertd.api.parsers import OutputSpec, detect
from expertd.api.protocols.envelope import Envelope, finite
from expertd.api.protocols.fields import NoopValues, TopCount, as_text
from expertd.api.protocols.generation_body import GenerationBody
from expertd.api.router_client import ServedModel

_MAX_PROMPTS, _MAX_TOKENS = 2048, 1 << 21
_Given = str | list[int] | list[str] | list[list[int]]


def _prompts(value: Any) -> list[str | list[int]]:
    if isinstance(value, list) and len(value) > _MAX_PROMPTS and type(value[0]) is not int:
        raise ValueError(f"may be a list of at most {_MAX_PROMPTS} prompts")

    def is_ids(item: Any) -> bool:
        return isinstance(item, list) and all(type(token) is int for token in item)

    prompts = [value] if isinstance(value, str) or is_ids(value) else value
    if not isinstance(prompts, list) or not all(isinstance(item, str) or is_ids(item) for item in prompts):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return [as_text(item) if isinstance(item, str) else item for item in prompts]


class CompletionBody(GenerationBody):
    ignored_fields = GenerationBody.ignored_fields | {"parallel_tool_calls"}
    noop_values: ClassVar[NoopValues] = GenerationBody.noop_values | {
        "add_special_tokens": (True,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
    }
    synonyms: ClassVar[dict[str, str]] = GenerationBody.synonyms | {"max_completion_tokens": "max_tokens"}

    prompt: Annotated[
        list[str | list[int]],
        Field(max_length=_MAX_PROMPTS),
        BeforeValidator(_prompts, json_schema_input_type=_Given),
    ]
    logprobs: TopCount | None = None
    echo: bool = False

    def request(self, served: ServedModel) -> GenerationRequest:
        schema = self.answer_schema
        grammar = (
            detect("", {}).grammar(OutputSpec(schema=schema.checked()), "")
            if schema
            else self.structured_outputs.grammar()
        )
        prompts, tokens, characters = [], 0, 0
        for given in self.prompt:
            prompts.append(prompt := _prompt(given, served, self.echo)._replace(grammar=grammar))
            tokens += len(prompt.tokens)
            characters += len(prompt.text)
            if tokens > _MAX_TOKENS or characters > MAX_CHARACTERS:
                limits = f"{_MAX_TOKENS:,} tokens and {MAX_CHARACTERS:,} characters"
                raise invalid("prompt", f"the prompts may have at most {limits} in all")
        return replace(self._request(prompts, "prompt"), logprobs=self.logprobs, echo=self.echo)


class CompletionWriter(Envelope):
    id_prefix, response_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def response_fields(self, choice: Delta) -> Json:
        wanted = self._job.request.logprobs is not None
        logprobs = _logprobs(self._tokenizer, choice.echoed + choice.tokens) if wanted else None
        return {"text": choice.text, "logprobs": logprobs}

    def chunk_fields(self, delta: Delta) -> Json:
        return self.response_fields(delta)


def _prompt(given: str | list[int], served: ServedModel, echo: bool) -> Prompt:
    tokenizer = served.tokenizer
    try:
        tokens, starts = tokenizer.encode(given) if isinstance(given, str) else (given, ())
    except TooLong:
        raise too_long("prompt", served) from None
    check_prompt(tokens, served, "prompt")
    if not echo:
        return Prompt(tokens).packed()
    text, starts = (given, starts) if isinstance(given, str) else tokenizer.decode(given)
    return Prompt(tokens, text, starts).packed()


def _logprobs(tokenizer: Tokenizer, tokens: list[Token]) -> Json:
    def top(token: Token) -> dict[str, float] | None:
        """Returns the top logprobs in order, and that of the token itself."""
        if token.score is None:
            return None
        ranked = zip(token.score.top_tokens, token.score.top_logprobs, strict=True)
        entries: dict[str, float] = {}
        for id, logprob in [*ranked, (token.id, token.score.logprob)]:
            entries.setdefault(tokenizer.label(id), finite(logprob))
        return entries

    return {
        "tokens": LazyArray(tokens, lambda token: tokenizer.label(token.id)),
        "token_logprobs": LazyArray(
            tokens, lambda token: finite(token.score.logprob) if token.score else None
        ),
        "top_logprobs": LazyArray(tokens, top),
        "text_offset": LazyArray(tokens, lambda token: token.offset),
    }
