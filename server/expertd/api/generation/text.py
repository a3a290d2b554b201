"""Bytes to text as they arrive, and text up to the first stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back an unfinished character."""

    def __init__(self, *, skip_leading_space: bool = False) -> None:
        self.length = 0
        self._skip_space = skip_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, piece: bytes, *, last: bool = False) -> str:
        if self._skip_space and piece:
            piece, self._skip_space = piece.removeprefix(b" "), False
        fresh = self._decoder.decode(piece, last)
        self.length += len(fresh)
        return fresh


class Stops:
    """Holds back any end that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops, self._held = stops, ""

    def push(self, fresh: str) -> str:
        """The text that is now certain."""
        text = self.flush() + fresh
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            at, self.found = min(found)
            return text[:at]
        certain = self._first_doubt(text)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_doubt(self, text: str) -> int:
        doubts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(doubts, len(text))
