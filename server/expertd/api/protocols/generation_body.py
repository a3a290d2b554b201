"""The fields that chat and text completions share."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, model_validator

from expertd.api.generation.conversation import ResponseSchema
from expertd.api.generation.request import GenerationRequest, Prompt
from expertd.api.generation.sampling_params import SamplingParams
from expertd.api.http.errors import invalid
from expertd.api.protocols.fields import (
    OPENAI_IGNORED,
    Body,
    Count,
    NoopValues,
    StopStrings,
    TextFormat,
    small,
)
from expertd.api.protocols.structured_outputs import OUTER_FIELDS, StructuredOutputs

_MAX_CHOICES, _MAX_BIASES = 128, 1024
_Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]]


class StreamOptions(Body):
    ignored_fields = frozenset({"include_obfuscation"})
    noop_values: ClassVar[NoopValues] = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class GenerationBody(Body, SamplingParams):
    ignored_fields = OPENAI_IGNORED | {"verbosity"}
    noop_values: ClassVar[NoopValues] = {
        "best_of": (1,),
        "suffix": ("",),
        "functions": ([],),
        "modalities": (["text"],),
        "max_tokens": (-1,),
        "function_call": ("none", "auto"),
        **dict.fromkeys(("audio", "web_search_options"), ()),
        # vLLM's
        "skip_special_tokens": (True,),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
        **dict.fromkeys(("bad_words", "documents"), ([],)),
        **dict.fromkeys(("allowed_token_ids", "guided_grammar", "structural_tag", "chat_template"), ()),
        **dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds"), ()),
        # llama-server's
        "grammar": ("",),
        "lora": ([],),
        "typical_p": (1,),
        "top_n_sigma": (-1, 0),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs"), (0,)),
    }
    synonyms: ClassVar[dict[str, str]] = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}

    model: str | None = None
    max_tokens: Count | None = None
    min_tokens: Count = 0
    logit_bias: Annotated[_Biases, Field(max_length=_MAX_BIASES), BeforeValidator(small)] = {}
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=_MAX_CHOICES)] = 1
    stop: StopStrings = []
    stop_token_ids: Annotated[list[int], Field(max_length=_MAX_BIASES, fail_fast=True)] = []
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    response_format: TextFormat = TextFormat.model_validate({"type": "text"})
    ignore_eos: bool = False
    return_token_ids: bool = False
    return_experts: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _gather_constraints(cls, body: Any) -> Any:
        if not isinstance(body, dict) or not isinstance(inner := body.get("structured_outputs") or {}, dict):
            return body
        outer = {key: body[name] for name, key in OUTER_FIELDS.items() if body.get(name) is not None}
        rest = {name: value for name, value in body.items() if name not in OUTER_FIELDS}
        return rest | {"structured_outputs": outer | inner}

    @property
    def answer_schema(self) -> ResponseSchema | None:
        schema = self.response_format.response_schema("response_format")
        if schema and self.structured_outputs.constraints:
            raise invalid("structured_outputs", "cannot be given with response_format")
        return schema or self.structured_outputs.response_schema()

    def _request(self, prompts: list[Prompt], param: str) -> GenerationRequest:
        return GenerationRequest(
            prompts=prompts,
            prompt_param=param,
            max_tokens=self.max_tokens,
            sampling=self.given(),
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=self.seed,
            n=self.n,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            return_experts=self.return_experts,
        )
