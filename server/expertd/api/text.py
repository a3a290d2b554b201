"""Bytes to text as they arrive, up to the first stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back an unfinished character, and any end that may yet become a stop string."""

    def __init__(self, stops: Sequence[str] = (), *, skip_leading_space: bool = False) -> None:
        self.stopped = False
        self.length = 0  # characters decoded, those held back included
        self._stops, self._skip_space = stops, skip_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, piece: bytes, *, last: bool = False) -> str:
        """The text that is now certain."""
        if self._skip_space and piece:
            piece, self._skip_space = piece.removeprefix(b" "), False
        fresh = self._decoder.decode(piece, last)
        self.length += len(fresh)
        text = self._held + fresh
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        certain = len(text) if last else self._first_doubt(text)
        self._held = text[certain:]
        return text[:certain]

    def _first_doubt(self, text: str) -> int:
        doubts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(doubts, len(text))
