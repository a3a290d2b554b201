"""The retry policy: exponential backoff with jitter, on top of Retry-After."""

import random
from dataclasses import dataclass

from expertd_client._errors import RateLimited, StatusError, Unavailable

_BASE_DELAY = 0.5
_MAX_DOUBLINGS = 4
_MAX_RETRY_AFTER = 60.0
_jitter = random.SystemRandom()  # independent of any seed that the program sets


@dataclass(frozen=True)
class RetryPolicy:
    max_retries: int

    def __post_init__(self) -> None:
        if self.max_retries < 0:
            raise ValueError(f"retries must be 0 or more, not {self.max_retries}")

    def delay(self, error: StatusError, retried: int) -> float | None:
        """The seconds to wait before the next try, or None if there is to be none."""
        retry_after = error.retry_after or 0.0
        transient = isinstance(error, RateLimited | Unavailable) and retry_after <= _MAX_RETRY_AFTER
        if not transient or retried >= self.max_retries:
            return None
        return retry_after + _jitter.uniform(0, _BASE_DELAY * 2.0 ** min(retried, _MAX_DOUBLINGS))
