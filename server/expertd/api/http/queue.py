"""The limit on open requests."""

import contextlib
from collections.abc import Iterator

from expertd.api.http.errors import ApiError


class Queue:
    """A request takes one place, however many choices it has."""

    def __init__(self, limit: int) -> None:
        self._free = limit

    @contextlib.contextmanager
    def enter(self) -> Iterator[None]:
        if not self._free:
            raise ApiError(429, "The server's queue is full. Try again.", code="queue_full")
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1
