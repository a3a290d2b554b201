"""A limit on the bytes that requests hold together. It belongs to the event loop's thread."""

import asyncio
import contextlib
from collections.abc import Iterator

from expertd.api.http.errors import ApiError


class ByteBudget:
    """Large shares get their turns in order. A quarter is kept for small ones, which may pass them.

    No share is charged more than half. So the very largest run one at a time, and leave room for others.

        with budget.share() as share:
            await share.acquire(estimate)
            ...
            share.resize(measured)
    """

    def __init__(
        self,
        limit: int,
        *,
        small: int = 1 << 20,
        timeout: float | None = None,
        max_waiting: int | None = None,
    ) -> None:
        """A request gets a 429 after `timeout` seconds of waiting, or if `max_waiting` others wait."""
        self.limit, self._timeout, self._max_waiting = limit, timeout, max_waiting
        self._largest_small = small
        self._small = self._large = 0
        self._waiting = list[tuple["BudgetShare", int, asyncio.Future[None]]]()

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
        if self._try_in_turn(share, size):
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

    def _try_in_turn(self, share: "BudgetShare", size: int) -> bool:
        return (size <= self._largest_small or not self._waiting) and self._try(share, size)

    def _try(self, share: "BudgetShare", size: int, *, force: bool = False) -> bool:
        size = min(size, self.limit // 2)
        small, large = self._small, self._large
        for change, held in ((-share.size, share.size), (size, size)):
            if held <= self._largest_small:
                small += change
            else:
                large += change
        takes_reserve = size > self._largest_small and large > self.limit * 3 // 4
        if not force and (small + large > self.limit or takes_reserve):
            return False
        self._small, self._large, share.size = small, large, size
        return True

    def _wake(self) -> None:
        waiting, self._waiting = self._waiting, []
        for share, size, turn in waiting:
            if turn.done():
                continue
            if self._try_in_turn(share, size):
                turn.set_result(None)
            else:
                self._waiting.append((share, size, turn))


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
