"""The routers that a worker serves. The oldest places its experts, so that they never work at odds."""

import contextlib
from collections.abc import Iterator


class Routers:
    def __init__(self) -> None:
        self._links: dict[object, str] = {}

    @property
    def oldest(self) -> str:
        """An older router's id sorts first."""
        return min(list(self._links.values()), default="")

    @contextlib.contextmanager
    def linked(self, router: str) -> Iterator[None]:
        link = object()
        self._links[link] = router
        try:
            yield
        finally:
            del self._links[link]
