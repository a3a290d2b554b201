"""How busy each expert has been lately, from running totals of its rows."""

import math

import numpy as np

from expertd.rpc.stats import LOAD_SECONDS
from expertd_kernels import Host


class ExpertUsage:
    """Its arrays are `[layers, experts]`."""

    def __init__(self, shape: tuple[int, ...], now: float) -> None:
        self.load: Host = np.zeros(shape)  # rows a second, averaged with exponential weights
        self.last_used: Host = np.full(shape, now)
        self._totals: Host = np.zeros(shape, np.int64)
        self._updated = now

    def update(self, totals: Host, now: float) -> None:
        if now > self._updated:
            fresh, seconds = totals - self._totals, now - self._updated
            self.load = self.load + (fresh / seconds - self.load) * -math.expm1(-seconds / LOAD_SECONDS)
            self.last_used[fresh > 0] = now
            self._totals, self._updated = totals, now

    def touch(self, keys: Host, now: float) -> None:
        """Counts the experts `keys[N, 2]` as just used, though they have had no row."""
        self.last_used[tuple(keys.T)] = now

    def is_current(self, totals: Host) -> Host:
        """Marks the experts that have had no row since the last update."""
        return np.asarray(totals == self._totals)
