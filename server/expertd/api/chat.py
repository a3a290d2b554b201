"""/v1/chat/completions"""

from expertd.api.envelope import Dialect, Json, finite
from expertd.api.errors import invalid
from expertd.api.job import Delta, Job, Prompt, too_long
from expertd.api.router_client import Served
from expertd.api.schema import ChatBody
from expertd.api.tokenizer import Tokenizer, TooLong
from expertd_protos import router_pb2


def prepare(body: ChatBody, served: Served) -> tuple[Job, Dialect]:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    messages = [{"content": ""} | message.model_dump(exclude_none=True) for message in body.messages]
    try:
        prompt = Prompt(served.tokenizer.encode_chat(messages))
    except TooLong:
        raise too_long("messages", served) from None
    except ValueError as error:
        raise invalid("messages", str(error)) from error
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    top = body.top_logprobs if body.logprobs else None
    job = Job(served, body, [prompt], "messages", max_tokens, top, starts_text=True)

    def logprobs(delta: Delta) -> Json | None:
        content = [_entry(served.tokenizer, token.id, token.score) for token in delta.tokens if token.score]
        return {"content": content, "refusal": None} if body.logprobs else None

    def whole(delta: Delta) -> Json:
        return {
            "message": {"role": "assistant", "content": delta.text, "refusal": None},
            "logprobs": logprobs(delta),
        }

    def chunk(delta: Delta) -> Json:
        return {"delta": {"content": delta.text}, "logprobs": logprobs(delta)}

    opening = {"delta": {"role": "assistant", "content": ""}}
    return job, Dialect("chatcmpl", "chat.completion", "chat.completion.chunk", whole, chunk, opening)


def _entry(tokenizer: Tokenizer, token: int, score: router_pb2.Score) -> Json:
    def describe(token: int, logprob: float) -> Json:
        return {
            "token": tokenizer.label(token),
            "logprob": finite(logprob),
            "bytes": list(tokenizer.piece(token)),
        }

    return describe(token, score.logprob) | {
        "top_logprobs": list(map(describe, score.top_tokens, score.top_logprobs))
    }
