"""Incremental detokenization, and stop strings."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Decodes tokens' bytes as they arrive, holding back an incomplete character."""

    def __init__(self, *, skip_leading_space: bool = False) -> None:
        self.length = 0
        self._skip_space = skip_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, piece: bytes, *, last: bool = False) -> str:
        if self._skip_space and piece:
            piece = piece.removeprefix(b" ")
            self._skip_space = False
        new_text = self._decoder.decode(piece, last)
        self.length += len(new_text)
        return new_text


class StopChecker:
    """Finds the first stop string, holding back any suffix that may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._held = ""

    def push(self, new_text: str) -> str:
        """Returns the text that is now safe to send."""
        text = self.flush() + new_text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            at, self.found = min(found)
            return text[:at]
        certain = self._partial_match_start(text)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _partial_match_start(self, text: str) -> int:
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))
