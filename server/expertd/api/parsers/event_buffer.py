"""Collects a parser's events, less the whitespace around reasoning and calls."""

import itertools

from expertd.api.parsers.events import Arguments, Content, Event, Reasoning, ToolCallStart

Prose = type[Content] | type[Reasoning]


class EventBuffer:
    def __init__(self, *, parallel: bool) -> None:
        self._parallel = parallel
        self._pieces: list[tuple[type[Event], str]] = []
        self._space: list[str] = []  # held until it is known what follows
        self._trimming = False
        self.called: list[str] = []  # the name of each call so far

    def prose(self, kind: Prose, text: str) -> None:
        if self._trimming:
            text = text.lstrip()
        if body := text.rstrip():
            self._add(kind, "".join(self._space) + body)
            self._space, self._trimming = [], False
        self._space.append(text[len(body) :])

    def content(self, text: str) -> None:
        self.prose(Content, text)

    def reasoning(self, text: str) -> None:
        self.prose(Reasoning, text)

    def verbatim(self, text: str) -> None:
        """Adds content that no call can follow, so its whitespace is not held back."""
        self.content(text)
        self.flush()

    def flush(self) -> None:
        self._add(Content, "".join(self._space))
        self._space = []

    def boundary(self) -> None:
        """Drops the whitespace on both sides of this place."""
        self._space, self._trimming = [], True

    def paragraph(self) -> None:
        self._space, self._trimming = ["\n\n"], True

    def call(self, name: str) -> None:
        self.boundary()
        self.called.append(name)
        if self._wanted:
            self._add(ToolCallStart, name)

    def arguments(self, text: str) -> None:
        if self._wanted:
            self._add(Arguments, text)

    def drain(self) -> list[Event]:
        events: list[Event] = []
        for kind, group in itertools.groupby(self._pieces, key=lambda piece: piece[0]):
            texts = [text for _, text in group]
            events += map(kind, texts if kind is ToolCallStart else ["".join(texts)])
        self._pieces = []
        return events

    @property
    def _wanted(self) -> bool:
        return self._parallel or len(self.called) == 1

    def _add(self, kind: type[Event], text: str) -> None:
        if text:
            self._pieces.append((kind, text))
