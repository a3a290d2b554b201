"""Runs many calls, a few at a time, and keeps their results in order."""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TypeAlias, TypeVar

from expertd_client._calls import Call
from expertd_client._errors import BatchError, ExpertdError
from expertd_client._progress import Progress
from expertd_client._types import Completion

T = TypeVar("T")
Outcome: TypeAlias = Completion | ExpertdError
CONCURRENCY = 16


def items(given: Iterable[T]) -> list[T]:
    """Refuses one prompt or conversation, which would pass for a batch of its parts."""
    listed = list(given)
    if isinstance(given, str) or any(isinstance(item, Mapping | int) for item in listed):
        raise TypeError("a batch is a list of prompts or of conversations, not a single one")
    return listed


class Batch:
    """Every call is made, whichever others fail."""

    def __init__(
        self, calls: list[Call[Completion]], concurrency: int, progress: bool | None, return_exceptions: bool
    ) -> None:
        if concurrency < 1:
            raise ValueError(f"concurrency must be 1 or more, not {concurrency}")
        self._size, self._lanes = len(calls), min(concurrency, len(calls))
        self._waiting, self._return_exceptions = deque(enumerate(calls)), return_exceptions
        self._outcomes: dict[int, Outcome] = {}
        self._progress = Progress(len(calls), progress)

    def in_threads(self, run: Callable[[Call[Completion], threading.Event], Completion]) -> list[Outcome]:
        """`run` is given an event that is set once its result is no longer wanted."""
        finished: queue.SimpleQueue[tuple[int, Completion | BaseException]] = queue.SimpleQueue()
        abandoned = threading.Event()

        def lane() -> None:
            while not abandoned.is_set() and (turn := self._take()):
                index, call = turn
                try:
                    finished.put((index, run(call, abandoned)))
                except BaseException as error:
                    finished.put((index, error))

        with self._progress:
            try:
                for _ in range(self._lanes):  # daemons, or Ctrl-C would wait for a silent server at exit
                    threading.Thread(target=lane, name="expertd-batch", daemon=True).start()
                for _ in range(self._size):
                    self._record(*finished.get())
            finally:
                abandoned.set()
        return self._results()

    async def in_tasks(self, run: Callable[[Call[Completion]], Awaitable[Completion]]) -> list[Outcome]:
        async def lane() -> None:
            while turn := self._take():
                index, call = turn
                try:
                    self._record(index, await run(call))
                except ExpertdError as error:
                    self._record(index, error)

        with self._progress:
            lanes = [asyncio.create_task(lane()) for _ in range(self._lanes)]
            try:
                await asyncio.gather(*lanes)
            finally:
                self._waiting.clear()
                for task in lanes:
                    if not task.cancelling():  # a second cancellation would cut its clean-up short
                        task.cancel()
                await asyncio.gather(*lanes, return_exceptions=True)
        return self._results()

    def _take(self) -> tuple[int, Call[Completion]] | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def _record(self, index: int, outcome: Completion | BaseException) -> None:
        if not isinstance(outcome, Completion | ExpertdError):
            raise outcome
        self._outcomes[index] = outcome
        usage = outcome.usage if isinstance(outcome, Completion) else None
        self._progress.advance(
            tokens=usage.completion_tokens if usage else 0, failed=isinstance(outcome, ExpertdError)
        )

    def _results(self) -> list[Outcome]:
        outcomes = [self._outcomes[index] for index in range(self._size)]
        first = next((outcome for outcome in outcomes if isinstance(outcome, ExpertdError)), None)
        if first and not self._return_exceptions:
            raise BatchError(outcomes) from first
        return outcomes
