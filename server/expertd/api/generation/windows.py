"""Encodes a long text in overlapping windows, since a tokenizer takes hundreds of bytes for each token.

A window starts where a token of the one before does. The two are joined only where they agree on every token
of a stretch that is far from the edges of both, so the tokens are those of the whole text.
"""

import itertools
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from expertd.api.http.errors import invalid

_WINDOW, _MARGIN = 1 << 15, 1 << 10  # in characters
_WIDEST = 1 << 19  # in bytes


class EncodedPart(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # where each token starts and ends, counted from `base`
    base: int


class _Window:
    def __init__(self, backend: Any, text: str, start: int, size: int, special_tokens: bool) -> None:
        self.start, self.end = start, start + size
        (encoding,) = backend.encode_batch([text[start : self.end]], add_special_tokens=special_tokens)
        self._ids, self._offsets = encoding.ids, encoding.offsets

    @cached_property
    def _starts(self) -> list[int]:
        """They never fall, though a token that the tokenizer appends has the offset 0."""
        return list(itertools.accumulate((start for start, _ in self._offsets), max))

    def index(self, position: int) -> int:
        """The first token that starts there or later."""
        return bisect_left(self._starts, position - self.start)

    def tokens(self, start: int, end: int) -> list[tuple[int, int]]:
        """The id and the position of each token that starts in that stretch."""
        indices = range(self.index(start), self.index(end))
        return [(self._ids[at], self.start + self._starts[at]) for at in indices]

    def part(self, first: int, last: int | None) -> EncodedPart:
        return EncodedPart(self._ids[first:last], self._offsets[first:last], self.start)


def encode_windows(backend: Any, text: str, *, special_tokens: bool) -> Iterator[EncodedPart]:
    """Yields the text's tokens in order. It releases the GIL, and reads no further than its caller does."""
    window, first = _Window(backend, text, 0, _WINDOW, special_tokens), 0
    while window.end < len(text):
        joint = window.end - 2 * _MARGIN
        before, stretch = window.tokens(joint - _MARGIN, joint), window.tokens(joint, joint + _MARGIN)
        if before and stretch:
            following = _Window(backend, text, before[0][1], _WINDOW, special_tokens)
            if following.tokens(joint, joint + _MARGIN) == stretch:
                yield window.part(first, window.index(joint))
                window, first = following, following.index(joint)
                continue
        # They disagree inside a long run of one character, whose tokens depend on where it began.
        size = 2 * (window.end - window.start)
        if len(text[window.start : window.start + size].encode()) > _WIDEST:
            raise invalid("prompt", "it repeats one character too often in a row to be tokenised")
        window = _Window(backend, text, window.start, size, special_tokens)
    yield window.part(first, None)
