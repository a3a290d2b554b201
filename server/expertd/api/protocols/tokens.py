"""/tokenize and /detokenize, with the field names of both vLLM and llama-server."""

import functools
from array import array
from typing import Annotated, ClassVar

from pydantic import AliasChoices, Field

from expertd.api.generation.request import check_ids, too_long
from expertd.api.generation.tokenizer import MAX_COUNTED, TooLong
from expertd.api.http.errors import invalid
from expertd.api.http.transport import Json, LazyArray
from expertd.api.protocols.chat_body import ChatMessages, TemplateParams
from expertd.api.protocols.fields import Body, NoopValues, Text
from expertd.api.router_client import ServedModel


class TokenizeBody(TemplateParams):
    noop_values: ClassVar[NoopValues] = {"parse_special": (True,)}

    model: str | None = None
    prompt: Text | None = None
    content: Text | None = None
    messages: ChatMessages | None = None
    add_special_tokens: bool | None = Field(
        None, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )
    return_token_strs: bool = False
    with_pieces: bool = False

    def answer(self, served: ServedModel) -> Json:
        tokens, label = array("i", self._tokens(served)), functools.cache(served.tokenizer.label)
        return {
            "count": len(tokens),
            "max_model_len": served.model.max_model_len,
            "tokens": LazyArray(tokens, lambda id: {"id": id, "piece": label(id)})
            if self.with_pieces
            else LazyArray(tokens),
            "token_strs": LazyArray(tokens, label) if self.return_token_strs else None,
        }

    def _tokens(self, served: ServedModel) -> list[int]:
        if [self.prompt, self.content, self.messages].count(None) != 2:
            raise invalid("prompt", "give one of prompt, content and messages")
        if self.messages:
            if self.add_special_tokens:
                raise invalid("add_special_tokens", "a chat template adds its own")
            return self.conversation(self.messages).tokens(served)
        special = self.content is None if self.add_special_tokens is None else self.add_special_tokens
        try:
            return served.tokenizer.encode(
                self.prompt or self.content or "", special_tokens=special, counting=True
            )[0]
        except TooLong:
            raise too_long("prompt", served) from None


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Annotated[list[int], Field(max_length=MAX_COUNTED, fail_fast=True)]

    def answer(self, served: ServedModel) -> Json:
        check_ids(self.tokens, served, "tokens")
        text, _ = served.tokenizer.decode(self.tokens, "tokens")
        return {"prompt": text, "content": text}
