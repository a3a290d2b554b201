"""Logs how a worker's fetching is going."""

import logging
import time

from expertd.runtime.sizes import format_size

log = logging.getLogger("expertd.worker")
_INTERVAL_SECONDS = 5.0


class FetchLog:
    """Counts from the last placement. Its rate leaves out the time between fetches."""

    def __init__(self) -> None:
        self._experts = 0
        self.expect(0)
        self.resume()

    def expect(self, experts: int) -> None:
        """Reports what has been fetched so far, and counts afresh."""
        if self._experts:
            self._report()
        self._expected, self._experts, self._bytes, self._seconds = experts, 0, 0, 0.0
        self._due = time.monotonic() + _INTERVAL_SECONDS
        if experts:
            log.info("fetching %d experts", experts)

    def resume(self) -> None:
        self._noted = time.monotonic()

    def note(self, size: int, *, ends_expert: bool) -> None:
        now = time.monotonic()
        self._bytes += size
        self._seconds += now - self._noted
        self._noted = now
        if ends_expert:
            self._experts += 1
        if self._experts and now >= self._due:
            self._due = now + _INTERVAL_SECONDS
            self._report()

    def finish(self) -> None:
        self.expect(0)

    def _report(self) -> None:
        count = f"{self._experts} of {self._expected}" if self._experts <= self._expected else self._experts
        rate = int(self._bytes / max(self._seconds, 1e-6))
        log.info("fetched %s experts: %s at %s/s", count, format_size(self._bytes), format_size(rate))
