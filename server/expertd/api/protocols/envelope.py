"""What the answers of chat and text completions have in common: the objects around their choices."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from expertd.api.generation.job import Job
from expertd.api.generation.output_processor import Delta, Token
from expertd.api.http.errors import ApiError
from expertd.api.http.transport import KEEP_ALIVE, Json, LazyArray, event
from expertd.api.protocols.generation_body import GenerationBody


def finite(logprob: float) -> float:
    """JSON has no infinity. OpenAI writes -9999 for an impossible token."""
    return max(logprob, -9999.0)


class Envelope(ABC):
    id_prefix: str
    response_object: str
    chunk_object: str
    opening: Json | None = None  # the fields of a chunk that goes before each choice's first

    def __init__(self, body: GenerationBody, job: Job) -> None:
        self._body, self._job, self._tokenizer = body, job, job.served.tokenizer
        self._opened: set[int] = set()
        self._head: Json = {
            "id": job.new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.response_object,
            "created": int(time.time()),
            "model": job.served.name,
        }
        if body.stream_options.include_usage:
            self._head["usage"] = None

    @abstractmethod
    def response_fields(self, choice: Delta) -> Json: ...

    @abstractmethod
    def chunk_fields(self, delta: Delta) -> Json: ...

    def response(self, choices: list[Delta]) -> Json:
        listed = (self._choice(choice, self.response_fields(choice)) for choice in choices)
        return self._head | {"choices": listed, "usage": self._usage()}

    def events(self, delta: Delta) -> bytes:
        return b"".join(event(self._head | {"choices": [choice]}) for choice in self._chunks(delta))

    def ending(self) -> bytes:
        usage = event(self._head | {"choices": [], "usage": self._usage()})
        return (usage if self._body.stream_options.include_usage else b"") + b"data: [DONE]\n\n"

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def failure(self, error: ApiError) -> bytes:
        return event(error.body)

    def _chunks(self, delta: Delta) -> Iterator[Json]:
        if delta.index not in self._opened and self.opening:
            yield {"index": delta.index, **self.opening, "logprobs": None, "finish_reason": None}
        self._opened.add(delta.index)
        body = self._body
        each_token = self._job.request.logprobs is not None or body.return_token_ids or body.return_experts
        if delta.events or delta.finish_reason or each_token:
            yield self._choice(delta, self.chunk_fields(delta))

    def _choice(self, delta: Delta, fields: Json) -> Json:
        choice = {"index": delta.index, **fields, "finish_reason": delta.finish_reason}
        if self._body.return_token_ids:
            choice["token_ids"] = LazyArray(delta.token_ids)
        if self._body.return_experts:
            choice["experts"] = LazyArray(delta.tokens, _experts)
            if delta.echoed:
                choice["prompt_experts"] = LazyArray(delta.echoed, _experts)
        return choice

    def _usage(self) -> Json:
        job = self._job
        return {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": job.completion_tokens,
            "total_tokens": job.prompt_tokens + job.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": job.reasoning_tokens},
        }


def _experts(token: Token) -> list[list[int]]:
    assert token.route is not None
    ends = [0, *itertools.accumulate(token.route.counts)]
    return [list(token.route.experts[start:end]) for start, end in itertools.pairwise(ends)]
