"""Runs a request at the routers: generations out, deltas back."""

import itertools
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from expertd.api import metrics
from expertd.api.generation.answer_size import check_answer_size
from expertd.api.generation.output_processor import FINISH_REASONS, Delta, OutputProcessor
from expertd.api.generation.request import GenerationRequest
from expertd.api.http import records
from expertd.api.http.errors import ApiError, unavailable
from expertd.api.router_client import RouterClient, ServedModel
from expertd_protos import router_pb2

_GROUPS = itertools.count(1)


class Job:
    """One running request. Its constructor may be slow, and is safe to call off the event loop."""

    def __init__(self, request: GenerationRequest, served: ServedModel, router: RouterClient) -> None:
        request.check(served)
        self.request, self.served, self._router = request, served, router
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in request.prompts)
        self.completion_tokens = self.cached_tokens = self.reasoning_tokens = 0
        self._record = records.current.get()
        self._record.fields |= {"prompt_tokens": self.prompt_tokens, "choices": request.choices}
        self._group, self._first_token_time = next(_GROUPS), 0.0

    def new_id(self, prefix: str) -> str:
        """Makes the response's id, and adds it to the access log."""
        self._record.fields["completion_id"] = id = prefix + secrets.token_hex(16)
        return id

    async def run(self) -> AsyncGenerator[Delta]:
        request, choices = self.request, dict[int, OutputProcessor]()
        if request.echo:
            check_answer_size(request, max(len(prompt.tokens) for prompt in request.prompts))
        with self._router.generate(map(self._generation, range(request.choices)), request.choices) as stream:
            async for index, output in stream:
                _raise_failure(output)
                if index not in choices:
                    choices[index] = OutputProcessor(self.served.tokenizer, request, index)
                delta = choices[index].process(output)
                self._count(choices[index], output)
                self.reasoning_tokens += bool(delta.reasoning)
                if delta.finish_reason:
                    stream.cancel(index)  # the router knows nothing of stop strings
                    del choices[index]
                yield delta

    async def collect(self, hold: Callable[[int], None]) -> list[Delta]:
        """`hold` is told the size of the answer so far, and raises if there is no room for it."""
        request = self.request
        choices = [Delta(index) for index in range(request.choices)]
        echoed = request.n * self.prompt_tokens if request.echo else 0
        hold(check_answer_size(request, echoed))
        async with aclosing(self.run()) as deltas:
            async for delta in deltas:
                choices[delta.index].extend(delta)
                hold(check_answer_size(request, echoed + self.completion_tokens))
        return choices

    def _count(self, choice: OutputProcessor, output: router_pb2.Output) -> None:
        now = time.perf_counter()
        first = choice.outputs == 1
        if first:
            metrics.QUEUE.observe(output.queued_seconds)
        if first and choice.index % self.request.n == 0:  # each prompt counts once
            self.cached_tokens += output.cached_tokens
            self._record.fields["cached_tokens"] = self.cached_tokens
            metrics.PROMPT_TOKENS.inc(len(choice.prompt.tokens))
            metrics.CACHED_TOKENS.inc(output.cached_tokens)
        if output.HasField("token"):
            self.completion_tokens += 1
            self._note_speed(now)
            metrics.GENERATED_TOKENS.inc()
            (metrics.FIRST_TOKEN if first else metrics.INTER_TOKEN).observe(
                now - (choice.last_token_time or self._record.started)
            )
            choice.last_token_time = now

    def _note_speed(self, now: float) -> None:
        fields = self._record.fields
        fields["completion_tokens"] = self.completion_tokens
        if self.completion_tokens == 1:
            self._first_token_time, fields["first_token_seconds"] = now, round(now - self._record.started, 3)
        else:
            seconds = now - self._first_token_time
            fields["tokens_per_second"] = round((self.completion_tokens - 1) / seconds, 1)

    def _generation(self, index: int) -> router_pb2.Generation:
        request, model = self.request, self.served.model
        prompt, sample = request.prompts[index // request.n], index % request.n
        room = model.max_model_len - len(prompt.tokens)  # always sent, since routers' limits may differ
        sampling = {**self.served.defaults, **request.sampling}
        return router_pb2.Generation(
            prompt=prompt.tokens,
            max_tokens=room if request.max_tokens is None else min(request.max_tokens, room),
            min_tokens=min(request.min_tokens, room),
            stop_tokens=request.stop_token_ids,
            ignore_eos=request.ignore_eos,
            temperature=sampling["temperature"],
            top_k=min(max(int(sampling["top_k"]), 0), model.vocab_size),
            top_p=sampling["top_p"],
            min_p=sampling["min_p"],
            presence_penalty=sampling["presence_penalty"],
            frequency_penalty=sampling["frequency_penalty"],
            repetition_penalty=sampling["repetition_penalty"],
            logit_bias=request.logit_bias,
            grammar=prompt.grammar,
            seed=secrets.randbits(64) if request.seed is None else (request.seed + sample) % 2**64,
            logprobs=request.logprobs,
            score_prompt=request.echo and request.logprobs is not None,
            return_experts=request.return_experts,
            return_prompt_experts=request.return_experts and request.echo,
            request_id=self._record.id,
            group=self._group,
        )


def _raise_failure(output: router_pb2.Output) -> None:
    if output.finish == router_pb2.FINISH_UNAVAILABLE:
        raise unavailable(output.error)
    if output.finish and output.finish not in FINISH_REASONS:
        raise ApiError(400 if output.finish == router_pb2.FINISH_INVALID else 500, output.error)
