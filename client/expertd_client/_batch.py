"""Runs many calls, a few at a time, and keeps their results in order."""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TypeAlias, TypeVar

from expertd_client._calls import ApiCall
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


class BatchRunner:
    """Runs a batch with bounded concurrency. A failed call stops no other."""

    def __init__(
        self,
        calls: list[ApiCall[Completion]],
        concurrency: int,
        progress: bool | None,
        return_exceptions: bool,
    ) -> None:
        if concurrency < 1:
            raise ValueError(f"concurrency must be 1 or more, not {concurrency}")
        self._size = len(calls)
        self._concurrency = min(concurrency, len(calls))
        self._waiting = deque(enumerate(calls))
        self._return_exceptions = return_exceptions
        self._outcomes: dict[int, Outcome] = {}
        self._progress = Progress(len(calls), progress)

    def in_threads(self, run: Callable[[ApiCall[Completion], threading.Event], Completion]) -> list[Outcome]:
        """`run` is given an event that is set once its result is no longer wanted."""
        finished: queue.SimpleQueue[tuple[int, Completion | BaseException]] = queue.SimpleQueue()
        cancelled = threading.Event()

        def worker() -> None:
            while not cancelled.is_set() and (item := self._take()):
                index, call = item
                try:
                    finished.put((index, run(call, cancelled)))
                except BaseException as error:
                    finished.put((index, error))

        with self._progress:
            try:
                # Daemons, or Ctrl-C would wait for a silent server at exit.
                for _ in range(self._concurrency):
                    threading.Thread(target=worker, name="expertd-batch", daemon=True).start()
                for _ in range(self._size):
                    self._record(*finished.get())
            finally:
                cancelled.set()
        return self._results()

    async def in_tasks(self, run: Callable[[ApiCall[Completion]], Awaitable[Completion]]) -> list[Outcome]:
        async def worker() -> None:
            while item := self._take():
                index, call = item
                try:
                    self._record(index, await run(call))
                except ExpertdError as error:
                    self._record(index, error)

        with self._progress:
            workers = [asyncio.create_task(worker()) for _ in range(self._concurrency)]
            try:
                await asyncio.gather(*workers)
            finally:
                self._waiting.clear()
                for task in workers:
                    if not task.cancelling():  # a second cancellation would cut its clean-up short
                        task.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
        return self._results()

    def _take(self) -> tuple[int, ApiCall[Completion]] | None:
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
