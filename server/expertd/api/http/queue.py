"""The limit on open requests."""

import contextlib
from collections.abc import Iterator

from expertd.api.http.errors import ApiError


class Queue:
    """Counts the open requests, each once for every choice that it generates."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open = 0

    def enter(self) -> contextlib.AbstractContextManager[None]:
        return self._hold(1, others=self._open)

    def reserve_choices(self, choices: int) -> contextlib.AbstractContextManager[None]:
        """Takes slots for an admitted request's other choices. It may overfill, so that a large `n` fits."""
        return self._hold(choices - 1, others=self._open - 1 if choices > 1 else 0)

    @contextlib.contextmanager
    def _hold(self, slots: int, others: int) -> Iterator[None]:
        if others >= self._limit:
            raise ApiError(429, "The server's queue is full. Try again.", code="queue_full")
        self._open += slots
        try:
            yield
        finally:
            self._open -= slots
