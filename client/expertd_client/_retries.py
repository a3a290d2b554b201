"""When to ask again."""

import random
from dataclasses import dataclass

from expertd_client._errors import RateLimited, StatusError, Unavailable

_FIRST_SECONDS, _DOUBLINGS, _LONGEST_RETRY_AFTER = 0.5, 4, 60.0
_jitter = random.SystemRandom()  # independent of any seed that the program sets


@dataclass(frozen=True)
class Retries:
    most: int

    def __post_init__(self) -> None:
        if self.most < 0:
            raise ValueError(f"retries must be 0 or more, not {self.most}")

    def pause(self, error: StatusError, retried: int) -> float | None:
        """The seconds to wait before the next try, or None if there is to be none."""
        asked = error.retry_after or 0.0
        passing = isinstance(error, RateLimited | Unavailable) and asked <= _LONGEST_RETRY_AFTER
        if not passing or retried >= self.most:
            return None
        return asked + _jitter.uniform(0, _FIRST_SECONDS * 2.0 ** min(retried, _DOUBLINGS))
