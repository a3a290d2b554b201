"""Reads text that is still arriving.

A reader is a generator that yields when it needs more text. It is written as if it had all the text, and so
cannot tell where the chunks were cut. Nothing is read twice.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from expertd.api.parsers.events import Event

_T = TypeVar("_T")
Reader = Generator[None, None, _T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


def discard(text: str) -> None:
    """The sink for text that nobody wants."""


class Scanner:
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._record: list[str] | None = None
        self._tap: Sink = discard
        self.truncated = False  # whether the text ended at the token limit

    def feed(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def record(self) -> None:
        """Keeps what is read from here on, in case it proves not to be what it seemed."""
        self._record = []

    def stop_recording(self) -> str:
        text, self._record = "".join(self._record or ()), None
        return text

    @contextlib.contextmanager
    def tapped(self, sink: Sink) -> Iterator[None]:
        """Copies all that is read to `sink`, whatever the reader records."""
        self._tap = sink
        try:
            yield
        finally:
            self._tap = discard

    def advance(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self._tap(text)
        if self._record is not None:
            self._record.append(text)
        return text

    def peek(self) -> Reader[str]:
        """The next character, or nothing at the end."""
        return self.ahead(1)

    def ahead(self, count: int) -> Reader[str]:
        """The next characters, unread. There are fewer only at the end."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._text[self._at : self._at + count]

    def sees(self, word: str, *, or_truncated: bool = False) -> Reader[bool]:
        """`or_truncated` also accepts a text that ends part of the way through the word."""
        while (seen := self._text[self._at : self._at + len(word)]) != word:
            if not word.startswith(seen):
                return False
            if self._ended:
                return or_truncated and bool(seen)
            yield
        return True

    def take(self, word: str, *, or_truncated: bool = False) -> Reader[bool]:
        if found := (yield from self.sees(word, or_truncated=or_truncated)):
            self.advance(len(word))
        return found

    def run(self, characters: re.Pattern[str], sink: Sink) -> Reader[None]:
        """Reads the longest match of a pattern of the form `[...]*`."""
        while True:
            if match := characters.match(self._text, self._at):
                sink(self.advance(match.end() - self._at))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def skip_space(self, sink: Sink = discard) -> Reader[None]:
        return self.run(_SPACE, sink)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reader[str]:
        """Reads up to the first marker, which it returns unread, or else to the end."""
        whole, begun = _patterns(markers)
        longest = max(map(len, markers), default=0)
        while True:
            match = whole.search(self._text, self._at)
            tail = max(self._at, len(self._text) - longest)
            partial = None if self._ended else begun.search(self._text, tail)
            if match and not (partial and partial.start() <= match.start()):  # one marker may hold another
                break
            sink(self.advance((partial.start() if partial else len(self._text)) - self._at))
            if self._ended:
                return ""
            yield
        sink(self.advance(match.start() - self._at))
        return match[0]


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Returns patterns for a whole marker, and for a partial one at the end of a text."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (markers, starts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")


class OutputParser:
    """Turns one answer into events, a chunk at a time."""

    def __init__(self, scanner: Scanner, reader: Reader[None], drain: Callable[[], list[Event]]) -> None:
        self._scanner, self._reader, self._drain = scanner, reader, drain

    def push(self, text: str, *, last: bool = False, truncated: bool = False) -> list[Event]:
        """Returns the events that are now certain."""
        self._scanner.truncated = truncated
        self._scanner.feed(text, last=last)
        next(self._reader, None)
        return self._drain()
