"""The validated request that every protocol's body becomes."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from expertd.api.http.errors import ApiError, invalid
from expertd.api.parsers import OutputParser
from expertd.api.router_client import ServedModel

_MAX_GENERATIONS = 4096


class Prompt(NamedTuple):
    tokens: Sequence[int]
    # What `echo` gives back: the text, and where each token starts in it.
    text: str = ""
    offsets: Sequence[int] = ()
    grammar: str = ""  # for structured output
    parser: Callable[[], OutputParser] | None = None  # for chat, and not for text completions

    def packed(self) -> "Prompt":
        """Returns it with valid ids in four bytes each, where a list takes forty."""
        return self._replace(tokens=array("i", self.tokens))


@dataclass(frozen=True)
class GenerationRequest:
    """Choice `p * n + i` is sample i of prompt p."""

    prompts: list[Prompt]
    prompt_param: str  # the field that errors about the prompts name
    max_tokens: int | None
    # The sampling params that the request set. The model's defaults fill in the rest.
    sampling: Mapping[str, float] = field(default_factory=dict)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0
    ignore_eos: bool = False
    logprobs: int | None = None
    echo: bool = False
    return_experts: bool = False

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    def check(self, served: ServedModel) -> None:
        if self.choices > _MAX_GENERATIONS:
            raise invalid("n", f"a request may ask for at most {_MAX_GENERATIONS} choices in all")
        for prompt in self.prompts:
            check_prompt(prompt.tokens, served, self.prompt_param, generates=self.max_tokens != 0)
        check_ids(list(self.logit_bias), served, "logit_bias")
        check_ids(list(self.stop_token_ids), served, "stop_token_ids")


def check_ids(tokens: Sequence[int], served: ServedModel, param: str) -> None:
    if tokens and (min(tokens) < 0 or max(tokens) >= served.model.vocab_size):
        raise invalid(param, f"token ids must be from 0 to {served.model.vocab_size - 1}")


def check_prompt(tokens: Sequence[int], served: ServedModel, param: str, *, generates: bool = False) -> None:
    if not tokens:
        raise invalid(param, "must not be empty")
    if len(tokens) + generates > served.model.max_model_len:
        note = ", and its answer needs one more" if generates else ""
        raise too_long(param, served, f"{len(tokens)}{note}")
    check_ids(tokens, served, param)


def too_long(param: str, served: ServedModel, count: str = "far more") -> ApiError:
    problem = f"the maximum context length is {served.model.max_model_len} tokens; the prompt has {count}"
    # Anthropic's clients, LiteLLM and LangChain know an overflow by its first words.
    return ApiError(400, f"prompt is too long: {param}: {problem}", param, "context_length_exceeded")
