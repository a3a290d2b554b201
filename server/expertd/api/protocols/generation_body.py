"""The fields that chat and text completions share."""

from typing import Annotated, ClassVar

from pydantic import Field

from expertd.api.generation.conversation import ResponseSchema
from expertd.api.generation.request import GenerationRequest, Prompt
from expertd.api.generation.sampling_params import SamplingParams
from expertd.api.protocols.fields import OPENAI_IGNORED, Body, Count, NoopValues, StopStrings, TextFormat

_MAX_CHOICES, _MAX_BIASES = 128, 1024
_Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]]


class StreamOptions(Body):
    ignored_fields = frozenset({"include_obfuscation"})
    noop_values: ClassVar[NoopValues] = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class GenerationBody(Body, SamplingParams):
    ignored_fields = OPENAI_IGNORED
    noop_values: ClassVar[NoopValues] = {
        "best_of": (1,),
        "suffix": ("",),
        "functions": ([],),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "skip_special_tokens": (True,),
    }

    model: str | None = None
    max_tokens: Count | None = None
    logit_bias: Annotated[_Biases, Field(max_length=_MAX_BIASES)] = {}
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=_MAX_CHOICES)] = 1
    stop: StopStrings = []
    response_format: TextFormat = TextFormat.model_validate({"type": "text"})
    ignore_eos: bool = False
    return_token_ids: bool = False
    return_experts: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def answer_schema(self) -> ResponseSchema | None:
        return self.response_format.response_schema("response_format")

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
            ignore_eos=self.ignore_eos,
            return_experts=self.return_experts,
        )
