"""Which experts deserve fast memory. It reads no clock and moves nothing.

A token visits the layers in a cycle, so the least recently used expert is the next one needed, and LRU
scores nothing once a token's experts exceed the budget. This policy goes by frequency instead.
"""

from dataclasses import dataclass

import numpy as np

from expertd_kernels import Host


@dataclass(frozen=True)
class Settings:
    # Each expert has two running averages of the share of a step's tokens that choose it. The quick one
    # follows the text, and the slow one remembers what is always popular.
    quick: float = 0.1
    slow: float = 0.02
    slow_weight: float = 2.0
    # How far a newcomer must lead the coldest resident. A load costs more than a miss, so few are made.
    margin: float = 0.15
    # A call of more rows is a prefill or a large batch. It needs nearly every expert, so it says nothing
    # of which to keep, and it may not push out those that decode is using.
    bulk_rows: int = 32


class Policy:
    """Scores are indexed by `layer * experts + expert`."""

    def __init__(self, layers: int, experts: int, settings: Settings | None = None) -> None:
        self._settings = settings or Settings()
        self._rates = np.array([[self._settings.quick], [self._settings.slow]])
        self._averages = np.zeros((layers, 2, experts))
        self.scores: Host = np.zeros(layers * experts)
        self._by_layer = self.scores.reshape(layers, experts)

    def observe(self, layer: int, counts: Host, rows: int) -> None:
        """A call of `rows` rows gave each expert `counts[E]` of them."""
        if rows <= self._settings.bulk_rows:
            averages = self._averages[layer, :, : len(counts)]
            averages += self._rates * (counts / rows - averages)
            self._by_layer[layer, : len(counts)] = averages[0] + self._settings.slow_weight * averages[1]

    def admits(self, newcomer: int, victim: int, rows: int) -> bool:
        leads = self.scores[newcomer] > self.scores[victim] * (1 + self._settings.margin)
        return bool(leads) and rows <= self._settings.bulk_rows
