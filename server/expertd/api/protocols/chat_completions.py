"""The response of /v1/chat/completions."""

from collections import Counter

from expertd.api.generation.conversation import tool_call
from expertd.api.generation.job import Job
from expertd.api.generation.output_processor import Delta, Token
from expertd.api.http.transport import Json, LazyArray
from expertd.api.parsers import Arguments, ToolCallStart
from expertd.api.protocols.envelope import Envelope, finite
from expertd.api.protocols.generation_body import GenerationBody


class ChatWriter(Envelope):
    id_prefix, response_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    opening = {"delta": {"role": "assistant", "content": ""}}  # noqa: RUF012

    def __init__(self, body: GenerationBody, job: Job) -> None:
        super().__init__(body, job)
        self._calls_so_far: Counter[int] = Counter()  # by choice index

    def response_fields(self, choice: Delta) -> Json:
        message = {"role": "assistant", **self._message_fields(choice), "refusal": None}
        if calls := self._calls(choice):
            message |= {"content": choice.text or None, "tool_calls": list(calls.values())}
        return {"message": message, "logprobs": self._logprobs(choice)}

    def chunk_fields(self, delta: Delta) -> Json:
        fields = self._message_fields(delta)
        if calls := self._calls(delta):
            fields["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        return {"delta": fields, "logprobs": self._logprobs(delta)}

    def _message_fields(self, delta: Delta) -> Json:
        """Clients know the reasoning by either name."""
        if reasoning := delta.reasoning:
            return {"content": delta.text, "reasoning": reasoning, "reasoning_content": reasoning}
        return {"content": delta.text}

    def _calls(self, delta: Delta) -> dict[int, Json]:
        calls: dict[int, Json] = {}
        for event in delta.events:
            count = self._calls_so_far[delta.index]
            if isinstance(event, ToolCallStart):
                calls[count] = tool_call(self._tokenizer.format.call_id(), event.name, "")
                self._calls_so_far[delta.index] += 1
            elif isinstance(event, Arguments):
                call = calls.setdefault(count - 1, {"function": {"arguments": ""}})
                call["function"]["arguments"] += event.text
        return calls

    def _logprobs(self, delta: Delta) -> Json | None:
        if self._job.request.logprobs is None:
            return None
        scored = [token for token in delta.tokens if token.score]
        return {"content": LazyArray(scored, self._scores), "refusal": None}

    def _scores(self, token: Token) -> Json:
        assert token.score
        top = map(self._entry, token.score.top_tokens, token.score.top_logprobs)
        return self._entry(token.id, token.score.logprob) | {"top_logprobs": list(top)}

    def _entry(self, token: int, logprob: float) -> Json:
        label, piece = self._tokenizer.label(token), self._tokenizer.piece(token)
        return {"token": label, "logprob": finite(logprob), "bytes": list(piece)}
