"""A request as every protocol hands it on: prompts in, pieces of text out."""

import secrets
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import NamedTuple

from expertd.api import metrics, records
from expertd.api.channels import Channels
from expertd.api.errors import ApiError, invalid, unavailable
from expertd.api.router_client import RouterClient, Served
from expertd.api.schema import GenerationBody
from expertd.api.text import TextStream
from expertd_protos import router_pb2

_MOST_GENERATIONS = 4096
_FINISH_REASONS = {router_pb2.FINISH_STOP: "stop", router_pb2.FINISH_LENGTH: "length"}


class Prompt(NamedTuple):
    tokens: list[int]
    # What `echo` gives back: the text, and where each token starts in it.
    text: str = ""
    offsets: tuple[int, ...] = ()


class Token(NamedTuple):
    id: int
    offset: int  # in its choice's text
    score: router_pb2.Score | None


@dataclass
class Delta:
    """What a choice has gained. A whole choice is the sum of its deltas."""

    index: int
    text: str = ""
    echoed: list[Token] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.echoed += later.echoed
        self.tokens += later.tokens
        self.finish_reason = later.finish_reason


@dataclass
class Job:
    """Choice `p * n + i` is sample i of prompt p."""

    served: Served
    body: GenerationBody
    prompts: list[Prompt]
    prompt_param: str
    max_tokens: int | None
    logprobs: int | None
    echo: bool = False
    starts_text: bool = False  # the answer is a text of its own, and does not continue the prompt's
    completion_tokens: int = 0
    cached_tokens: int = 0

    def __post_init__(self) -> None:
        if len(self.prompts) * self.body.n > _MOST_GENERATIONS:
            raise invalid("n", f"a request may ask for at most {_MOST_GENERATIONS} choices in all")
        for prompt in self.prompts:
            check_prompt(prompt.tokens, self.served, self.prompt_param, generates=self.max_tokens != 0)

    async def run(self, router: RouterClient) -> AsyncGenerator[Delta]:
        count = self.body.n
        choices = [
            _Choice(self, index, self.prompts[index // count]) for index in range(len(self.prompts) * count)
        ]
        record = records.current.get()
        record.fields |= {
            "prompt_tokens": sum(len(prompt.tokens) for prompt in self.prompts),
            "choices": len(choices),
        }
        generations = [self._generation(choice.prompt, choice.index % count, record.id) for choice in choices]
        with router.generate(generations) as call:
            async for index, output in call:
                _raise_failure(output)
                delta = choices[index].take(output)
                self._count(choices[index], output, record)
                if delta.finish_reason:
                    call.cancel(index)  # the router knows nothing of stop strings
                yield delta

    def _count(self, choice: "_Choice", output: router_pb2.Output, record: records.Record) -> None:
        now, first = time.perf_counter(), choice.outputs == 1
        if first:
            metrics.QUEUE.observe(output.queued_seconds)
        if first and choice.index % self.body.n == 0:  # a resumed one would count anew
            self.cached_tokens += output.cached_tokens
            metrics.PROMPT_TOKENS.inc(len(choice.prompt.tokens))
            metrics.CACHED_TOKENS.inc(output.cached_tokens)
        if output.HasField("token"):
            self.completion_tokens += 1
            record.fields["completion_tokens"] = self.completion_tokens
            metrics.GENERATED_TOKENS.inc()
            (metrics.FIRST_TOKEN if first else metrics.INTER_TOKEN).observe(
                now - (choice.last_token or record.began)
            )
            choice.last_token = now

    def _generation(self, prompt: Prompt, sample: int, request_id: str) -> router_pb2.Generation:
        body, model = self.body, self.served.model
        room = model.max_model_len - len(
            prompt.tokens
        )  # said in any case, since routers may differ in theirs
        return router_pb2.Generation(
            prompt=prompt.tokens,
            max_tokens=room if self.max_tokens is None else min(self.max_tokens, room),
            ignore_eos=body.ignore_eos,
            temperature=body.temperature,
            top_k=min(max(body.top_k, 0), model.vocab_size),
            top_p=body.top_p,
            seed=secrets.randbits(64) if body.seed is None else (body.seed + sample) % 2**64,
            logprobs=self.logprobs,
            score_prompt=self.echo and self.logprobs is not None,
            request_id=request_id,
        )


def check_prompt(tokens: list[int], served: Served, param: str, *, generates: bool = False) -> None:
    model = served.model
    if not tokens:
        raise invalid(param, "must not be empty")
    if min(tokens) < 0 or max(tokens) >= model.vocab_size:
        raise invalid(param, f"token ids must be from 0 to {model.vocab_size - 1}")
    if len(tokens) + generates > model.max_model_len:
        raise too_long(param, served, f"{len(tokens)}{', and its answer needs one more' * generates}")


def too_long(param: str, served: Served, count: str = "far more") -> ApiError:
    problem = f"the maximum context length is {served.model.max_model_len} tokens; the prompt has {count}"
    return invalid(param, problem, "context_length_exceeded")


def _raise_failure(output: router_pb2.Output) -> None:
    if output.finish == router_pb2.FINISH_UNAVAILABLE:
        raise unavailable(output.error)
    if output.finish and output.finish not in _FINISH_REASONS:
        raise ApiError(400 if output.finish == router_pb2.FINISH_INVALID else 500, output.error)


class _Choice:
    def __init__(self, job: Job, index: int, prompt: Prompt) -> None:
        self.index, self.prompt, self.outputs = index, prompt, 0
        self.last_token = 0.0  # when it came
        self._tokenizer = job.served.tokenizer
        self._text = TextStream(
            job.body.stop, skip_leading_space=job.starts_text and self._tokenizer.adds_leading_space
        )
        self._channels = Channels() if job.starts_text and self._tokenizer.has_channels else None
        self._echo = job.echo
        self._offset = len(prompt.text) if job.echo else 0

    def take(self, output: router_pb2.Output) -> Delta:
        delta, piece = Delta(self.index), b""
        self.outputs += 1
        if self._echo and self.outputs == 1:
            scores = [None, *output.prompt_scores]
            delta.text, delta.echoed = (
                self.prompt.text,
                list(map(Token, self.prompt.tokens, self.prompt.offsets, scores)),
            )
        if output.HasField("token"):
            score = output.score if output.HasField("score") else None
            delta.tokens.append(Token(output.token, self._offset + self._text.length, score))
            if output.finish != router_pb2.FINISH_STOP:
                piece = self._shown(output.token)
        delta.text += self._text.push(piece, last=bool(output.finish))
        delta.finish_reason = "stop" if self._text.stopped else _FINISH_REASONS.get(output.finish)
        return delta

    def _shown(self, token: int) -> bytes:
        piece, special = self._tokenizer.piece(token), token in self._tokenizer.special
        shown = self._channels.shows(piece, special=special) if self._channels else not special
        return piece if shown else b""
