"""/v1/completions"""

from expertd.api.envelope import Dialect, Json, finite
from expertd.api.job import Delta, Job, Prompt, Token, check_prompt, too_long
from expertd.api.router_client import Served
from expertd.api.schema import CompletionBody
from expertd.api.text import TextStream
from expertd.api.tokenizer import Tokenizer, TooLong


def prepare(body: CompletionBody, served: Served) -> tuple[Job, Dialect]:
    prompts = [_prompt(given, served, body.echo) for given in body.prompt]
    job = Job(served, body, prompts, "prompt", body.max_tokens, body.logprobs, body.echo)

    def fields(delta: Delta) -> Json:
        logprobs = None if body.logprobs is None else _logprobs(served.tokenizer, delta.echoed + delta.tokens)
        return {"text": delta.text, "logprobs": logprobs}

    return job, Dialect("cmpl", "text_completion", "text_completion", fields, fields)


def _prompt(given: str | list[int], served: Served, echo: bool) -> Prompt:
    if isinstance(given, str):
        try:
            tokens, starts = served.tokenizer.encode(given)
        except TooLong:
            raise too_long("prompt", served) from None
        return Prompt(tokens, given, tuple(starts)) if echo else Prompt(tokens)
    if not echo:
        return Prompt(given)
    check_prompt(given, served, "prompt")
    stream, parts, offsets = TextStream(skip_leading_space=served.tokenizer.adds_leading_space), [], []
    for token in given:
        offsets.append(stream.length)
        parts.append(stream.push(served.tokenizer.piece(token)))
    return Prompt(given, "".join(parts) + stream.push(b"", last=True), tuple(offsets))


def _logprobs(tokenizer: Tokenizer, tokens: list[Token]) -> Json:
    def top(token: Token) -> dict[str, float] | None:
        """The best, best first, and the token itself."""
        if token.score is None:
            return None
        ranked = [
            *zip(token.score.top_tokens, token.score.top_logprobs, strict=True),
            (token.id, token.score.logprob),
        ]
        entries: dict[str, float] = {}
        for id, logprob in ranked:
            entries.setdefault(tokenizer.label(id), finite(logprob))
        return entries

    return {
        "tokens": [tokenizer.label(token.id) for token in tokens],
        "token_logprobs": [finite(token.score.logprob) if token.score else None for token in tokens],
        "top_logprobs": [top(token) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }
