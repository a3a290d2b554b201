"""The fields that chat and text completions share."""

from typing import Annotated, ClassVar

from pydantic import Field

from expertd.api.generation.conversation import Schema
from expertd.api.generation.request import Prompt, Request
from expertd.api.generation.sampling import Sampling
from expertd.api.protocols.fields import OPENAI_BOOKKEEPING, Body, Count, Neutral, StopStrings, TextFormat

_MAX_CHOICES, _MAX_BIASES = 128, 1024
_Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]]


class StreamOptions(Body):
    bookkeeping = frozenset({"include_obfuscation"})
    neutral: ClassVar[Neutral] = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class GenerationBody(Body, Sampling):
    bookkeeping = OPENAI_BOOKKEEPING
    neutral: ClassVar[Neutral] = {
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
    def answer_schema(self) -> Schema | None:
        return self.response_format.wanted("response_format")

    def _request(self, prompts: list[Prompt], param: str) -> Request:
        return Request(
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
