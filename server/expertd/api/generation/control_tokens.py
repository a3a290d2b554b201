"""Keeps a control token that a request's text spells out from becoming that token.

Before the template runs, each such spelling is replaced by a placeholder. The control tokens in the rendered
prompt are then the template's own, and the placeholders are encoded as the text that they stand for.
"""

import itertools
import re
import secrets
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from expertd.api.generation.windows import encode_windows
from expertd.api.parsers.history import MessageDict
from expertd.api.parsers.json_text import INVALID, dumps, loads
from expertd.api.parsers.syntax import REASONING_MARKERS, ReasoningMarkers

_BARRED = re.compile(r"<[|\uff5c].*>")
_WORDS = re.compile(r"[\w\s\u2581]*")
_INDEX_DIGITS = 6
_MAX_QUOTES = 1 << 18  # a placeholder is many times as long as what it stands for
# Templates look these keys up, so they must stay as they are.
_OWN_KEYS = {"role", "content", "name", "type", "function", "description", "parameters", "properties"}


class ControlTokens:
    def __init__(self, backend: Any, template: str) -> None:
        """Many vocabularies leave role and tool tokens unmarked, so those in the template count too."""
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._controls = {
            token: entry.content
            for token, entry in self._added.items()
            if not _WORDS.fullmatch(entry.content)
            and (entry.special or entry.content in template or _BARRED.fullmatch(entry.content))
        }
        self._reasoning = [pair for pair in REASONING_MARKERS if pair.close in template]
        # Templates cut a message at the end of reasoning, whether or not that marker is one token.
        spellings = sorted({*self._controls.values(), *(pair.close for pair in self._reasoning)})
        self._spelling = re.compile(_any_of(spellings) if spellings else "(?!)")
        # A placeholder is all digits, which no filter of a template changes.
        prefix = _secret()
        self._placeholders = {
            one: f"{prefix}{at:0{_INDEX_DIGITS}}" for at, one in enumerate(["", *spellings])
        }
        self._spellings = {placeholder: one for one, placeholder in self._placeholders.items()}
        self._placeholder = re.compile(f"{prefix}[0-9]{{{_INDEX_DIGITS}}}")
        alias = _secret()
        self._aliases = {one: f"<{alias}:{token}>" for token, one in self._controls.items()}

    def escape(self, value: Any) -> Any:
        """Copies a JSON value, with placeholders in its strings and keys."""
        if isinstance(value, str):
            return self._spelling.sub(lambda found: self._placeholders[found[0]], value)
        if isinstance(value, dict):
            return {
                key if key in _OWN_KEYS else self._escape_name(key): (
                    self._escape_name(item) if key == "name" and isinstance(item, str) else self.escape(item)
                )
                for key, item in value.items()
            }
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def check_size(self, value: Any) -> None:
        """Raises ValueError if a JSON value spells out too many control tokens to be escaped."""
        if any(itertools.islice(self._spelling.finditer(dumps(value)), _MAX_QUOTES, None)):
            raise ValueError(f"they quote control tokens more than {_MAX_QUOTES:,} times")

    def escape_message(self, message: MessageDict) -> MessageDict:
        escaped: MessageDict = self.escape(message)
        if message["role"] == "assistant" and message.get("content"):
            escaped["content"] = self._escape_answer(message["content"])
        for call in escaped.get("tool_calls") or ():
            # JSON's own escapes can hide a spelling until the arguments are parsed.
            value = loads(call["function"]["arguments"].strip())
            if value is not INVALID and (safe := self.escape(value)) != value:
                call["function"]["arguments"] = dumps(safe)
        return escaped

    def unescape(self, text: str) -> str:
        return self._placeholder.sub(lambda found: self._spellings.get(found[0], found[0]), text)

    def opening_reasoning(self, answer: str) -> ReasoningMarkers | None:
        """Returns the markers of the reasoning that an answer starts with, if it does."""
        return next((pair for pair in self._reasoning if answer.lstrip().startswith(pair.open)), None)

    def has_placeholders(self, text: str) -> bool:
        return bool(self._placeholder.search(text))

    def encode(self, text: str) -> Iterator[list[int]]:
        """Encodes a rendered prompt that has placeholders, a part at a time. It releases the GIL."""
        encoder, original_ids = self._encoder
        text = self.unescape(self._spelling.sub(lambda found: self._aliases.get(found[0], found[0]), text))
        for ids, offsets, base in encode_windows(encoder, text, special_tokens=False):
            tokens: list[int] = []
            for token, (start, end) in zip(ids, offsets, strict=True):
                control = self._controls.get(token)
                if token in original_ids:
                    tokens.append(original_ids[token])
                elif control and control in text[base + start : base + end]:
                    # The vocabulary's own merges reached the control token.
                    tokens += [one.id for part in control for one in encoder.model.tokenize(part)]
                else:
                    tokens.append(token)
            yield tokens

    def _escape_name(self, name: str) -> str:
        """A template's angle brackets around a name could complete a spelling, so placeholders part them."""
        escaped, empty = str(self.escape(name)), self._placeholders[""]
        return f"{empty}{escaped}{empty}" if self._spelling.search(f"<{escaped}> </{escaped}>") else escaped

    def _escape_answer(self, text: str) -> str:
        """The markers of a reasoning block that opens an answer stay, so that the template finds it."""
        if not (markers := self.opening_reasoning(text)):
            return str(self.escape(text))
        space, opener, rest = text.partition(markers.open)
        reasoning, closer, answer = rest.partition(markers.close)
        return f"{space}{opener}{self.escape(reasoning)}{closer}{self.escape(answer)}"

    @cached_property
    def _encoder(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows control tokens only by aliases, and the true ids of its added tokens.

        It shares the vocabulary. A prompt encoded whole keeps the merges and spaces that pieces would lose.
        """
        encoder = type(self._backend)(self._backend.model)
        encoder.normalizer = self._backend.normalizer
        encoder.pre_tokenizer = self._backend.pre_tokenizer
        names = {token: self._aliases.get(one.content, one.content) for token, one in self._added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        encoder.add_tokens(
            [
                type(entry)(names[token], **{flag: getattr(entry, flag) for flag in flags})
                for token, entry in self._added.items()
            ]
        )
        return encoder, {encoder.token_to_id(name): token for token, name in names.items()}


def _secret() -> str:
    return str(10**18 + secrets.randbelow(9 * 10**18))


def _any_of(words: Sequence[str]) -> str:
    """A pattern for the longest of the sorted words. As a trie, it is quick for thousands of them."""
    groups = itertools.groupby(words, lambda word: word[:1])
    branches = [re.escape(first) + _any_of([one[1:] for one in group]) for first, group in groups if first]
    if "" in words:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
