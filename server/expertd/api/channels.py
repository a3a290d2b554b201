"""gpt-oss writes its reasoning and its answer as messages on different channels. `final` is the answer."""

_OPENINGS, _BODY = (b"<|start|>", b"<|end|>", b"<|channel|>"), b"<|message|>"
MARKS = frozenset({*_OPENINGS, _BODY})


class Channels:
    """Its chat template ends a prompt inside a header."""

    def __init__(self) -> None:
        self._header: bytes | None = b""
        self._final = False

    def shows(self, piece: bytes, *, special: bool) -> bool:
        """Takes each token in turn, and says whether it is part of the answer."""
        if special and piece in _OPENINGS:
            self._header = b""
        elif self._header is None:
            return self._final and not special
        elif special and piece == _BODY:
            self._final, self._header = self._header.split()[:1] == [b"final"], None
        elif not special:
            self._header += piece
        return False
