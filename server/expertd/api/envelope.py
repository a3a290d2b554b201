"""What chat and text completions have in common: the objects around their choices."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any, NamedTuple

from expertd.api import records
from expertd.api.errors import ApiError
from expertd.api.job import Delta, Job
from expertd.api.router_client import RouterClient
from expertd.api.transport import Reply, encode, event

Json = dict[str, Any]


class Dialect(NamedTuple):
    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[Delta], Json]  # a choice's own fields
    chunk: Callable[[Delta], Json]
    opening: Json | None = None  # the fields of a chunk that goes before each choice's first


def finite(logprob: float) -> float:
    """JSON has no infinity. OpenAI writes -9999 for an impossible token."""
    return max(logprob, -9999.0)


def reply(job: Job, router: RouterClient, dialect: Dialect) -> Reply:
    head = {
        "id": f"{dialect.id_prefix}-{uuid.uuid4().hex}",
        "object": dialect.chunk_object if job.body.stream else dialect.whole_object,
        "created": int(time.time()),
        "model": job.served.model.name,
    }
    records.current.get().fields["completion_id"] = head["id"]
    write = _streamed if job.body.stream else _whole
    return Reply(write(job, job.run(router), dialect, head), stream=job.body.stream)


async def _whole(
    job: Job, deltas: AsyncGenerator[Delta], dialect: Dialect, head: Json
) -> AsyncGenerator[bytes]:
    choices = [Delta(index) for index in range(len(job.prompts) * job.body.n)]
    async with aclosing(deltas):
        async for delta in deltas:
            choices[delta.index].extend(delta)
    yield encode(
        head | {"choices": [_choice(job, c, dialect.whole(c)) for c in choices], "usage": _usage(job)}
    )


async def _streamed(
    job: Job, deltas: AsyncGenerator[Delta], dialect: Dialect, head: Json
) -> AsyncGenerator[bytes]:
    include_usage = job.body.stream_options.include_usage
    if include_usage:
        head = head | {"usage": None}
    opened: set[int] = set()

    def choices(delta: Delta) -> Iterable[Json]:
        if delta.index not in opened and dialect.opening:
            yield {"index": delta.index, **dialect.opening, "logprobs": None, "finish_reason": None}
        opened.add(delta.index)
        if delta.text or delta.finish_reason or job.logprobs is not None or job.body.return_token_ids:
            yield _choice(job, delta, dialect.chunk(delta))

    try:
        async with aclosing(deltas):
            async for delta in deltas:
                yield b"".join(event(head | {"choices": [choice]}) for choice in choices(delta))
    except ApiError as error:
        if not opened:
            raise
        records.current.get().failure = error.status
        yield event(error.body)
        return
    if include_usage:
        yield event(head | {"choices": [], "usage": _usage(job)})
    yield b"data: [DONE]\n\n"


def _choice(job: Job, delta: Delta, fields: Json) -> Json:
    choice = {"index": delta.index, **fields, "finish_reason": delta.finish_reason}
    if job.body.return_token_ids:
        choice["token_ids"] = [token.id for token in delta.tokens]
    return choice


def _usage(job: Job) -> Json:
    prompt_tokens = sum(len(prompt.tokens) for prompt in job.prompts)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": job.completion_tokens,
        "total_tokens": prompt_tokens + job.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
    }
