"""A limit on the bytes that requests hold together. It belongs to the event loop's thread."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator

from expertd.api.http.errors import ApiError

_SMALL = 1 << 20


class ByteBudget:
    """Large shares get their turns in order. A quarter is kept for small ones, which may pass them.

    A share that needs more than the other three quarters is charged just that, and so runs alone.

        with budget.share() as share:
            await share.acquire(estimate)
            ...
            share.resize(measured)
    """

    def __init__(self, limit: int, *, timeout: float | None = None, max_waiting: int | None = None) -> None:
        """A request gets a 429 after `timeout` seconds of waiting, or if `max_waiting` others wait."""
        self.limit, self._timeout, self._max_waiting = limit, timeout, max_waiting
        self._reserve = limit // 4
        self._small = self._large = 0
        self._waiting = deque[tuple["BudgetShare", int, asyncio.Future[None]]]()

    @property
    def used(self) -> int:
        return self._small + self._large

    @contextlib.contextmanager
    def share(self) -> Iterator["BudgetShare"]:
        """Yields an empty share. What it holds at the block's end is released."""
        share = BudgetShare(self)
        try:
            yield share
        finally:
            share.resize(0)

    async def acquire(self, share: "BudgetShare", size: int) -> None:
        self.resize(share, 0)  # one that held bytes while it waited could deadlock with another
        if (size <= _SMALL or not self._waiting) and self._try(share, size):
            return
        if self._max_waiting is not None and len(self._waiting) >= self._max_waiting:
            raise _exhausted()
        entry = share, size, asyncio.get_running_loop().create_future()
        self._waiting.append(entry)
        try:
            async with asyncio.timeout(self._timeout):
                await entry[2]
        except TimeoutError:
            raise _exhausted() from None
        finally:
            if entry in self._waiting:
                self._waiting.remove(entry)
                self._wake()

    def resize(self, share: "BudgetShare", size: int, *, force: bool = False) -> None:
        shrinks = size < share.size
        if not self._try(share, size, force=force or size <= share.size):
            raise _exhausted()
        if shrinks:
            self._wake()

    def _try(self, share: "BudgetShare", size: int, *, force: bool = False) -> bool:
        room = self.limit - self._reserve
        size = min(size, room)
        small, large = self._small, self._large
        for change, held in ((-share.size, share.size), (size, size)):
            if held <= _SMALL:
                small += change
            else:
                large += change
        if not force and (small + large > self.limit or (size > _SMALL and large > room)):
            return False
        self._small, self._large, share.size = small, large, size
        return True

    def _wake(self) -> None:
        while self._waiting:
            share, size, turn = self._waiting[0]
            if not turn.done():
                if not self._try(share, size):
                    return
                turn.set_result(None)
            self._waiting.popleft()


class BudgetShare:
    """What one request holds of a budget."""

    def __init__(self, budget: ByteBudget) -> None:
        self.size = 0
        self._budget = budget

    async def acquire(self, size: int) -> None:
        """Gives up what it holds, and waits until it can hold `size` bytes. Raises a 429 if it cannot."""
        await self._budget.acquire(self, size)

    def resize(self, size: int, *, force: bool = False) -> None:
        """Never waits. Growth that does not fit raises a 429, unless it is forced."""
        self._budget.resize(self, size, force=force)


def _exhausted() -> ApiError:
    return ApiError(429, "The server's memory for requests is full. Try again.", code="queue_full")
