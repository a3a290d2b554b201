"""vLLM's `structured_outputs`, which also takes a list of choices or a regular expression."""

import json
from typing import Annotated, Any, ClassVar

from llguidance import regex_to_lark
from pydantic import BeforeValidator, Field, model_validator

from expertd.api.generation.conversation import ResponseSchema
from expertd.api.http.errors import invalid
from expertd.api.http.transport import Json
from expertd.api.protocols.fields import Body, NoopValues, Text, small
from expertd.api.structured_output.validation import TooComplex, check_grammar

_PARAM = "structured_outputs"
_LONGEST_GRAMMAR = 64 << 10
# The older spellings, and llama-server's.
OUTER_FIELDS = {
    "guided_json": "json",
    "guided_choice": "choice",
    "guided_regex": "regex",
    "json_schema": "json",
}


def _loaded(value: Any) -> Any:
    try:
        return json.loads(small(value)) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("is nested too deep") from None


class StructuredOutputs(Body):
    noop_values: ClassVar[NoopValues] = {"json_object": (False,), "grammar": (), "structural_tag": ()}

    content: Annotated[Json, BeforeValidator(_loaded)] | None = Field(None, alias="json")
    json_object: bool = False
    choice: Annotated[list[Text], Field(min_length=1, fail_fast=True)] | None = None
    regex: Text | None = None

    @property
    def constraints(self) -> int:
        return self.json_object + sum(one is not None for one in (self.content, self.choice, self.regex))

    @model_validator(mode="after")
    def _has_one_constraint(self) -> "StructuredOutputs":
        if self.constraints > 1:
            raise ValueError("give only one of json, json_object, choice and regex")
        return self

    def response_schema(self) -> ResponseSchema | None:
        content = {"type": "object"} if self.json_object else self.content
        return None if content is None else ResponseSchema(content, _PARAM)

    def grammar(self) -> str:
        """Returns the grammar of a choice or a regular expression, or an empty one."""
        if self.choice:
            rule = " | ".join(json.dumps(one, ensure_ascii=False) for one in self.choice)
        elif self.regex is not None:
            rule = f"/{regex_to_lark(self.regex)}/"
        else:
            return ""
        if len(grammar := f"start: ANSWER\nANSWER: {rule}") > _LONGEST_GRAMMAR:
            raise invalid(_PARAM, f"may have at most {_LONGEST_GRAMMAR:,} characters")
        try:
            check_grammar(grammar)
        except (ValueError, TooComplex) as error:
            raise invalid(_PARAM, str(error)) from error
        return grammar
