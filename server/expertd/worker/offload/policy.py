"""The eviction policy: which experts deserve fast memory. It reads no clock and moves nothing.

A token visits the layers in a cycle, so the least recently used expert is the next one needed, and LRU
scores nothing once a token's experts exceed the budget. This policy goes by frequency instead.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from expertd.weights.experts import ExpertId


@dataclass(frozen=True)
class PolicyConfig:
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


class EvictionPolicy:
    """A layer's clock ticks with each of its calls. It is plain Python: a call names few experts."""

    def __init__(self, layers: int, settings: PolicyConfig | None = None) -> None:
        self._settings = settings or PolicyConfig()
        self._clocks = [0] * layers
        self._averages: dict[ExpertId, tuple[float, float, int]] = {}  # quick, slow, and as of which tick

    def is_bulk(self, rows: int) -> bool:
        return rows > self._settings.bulk_rows

    def observe(self, layer: int, counts: Mapping[int, int], rows: int) -> None:
        """A call of `rows` rows gave these experts that many each."""
        if self.is_bulk(rows):
            return
        settings, now = self._settings, self._clocks[layer] + 1
        self._clocks[layer] = now
        for expert, count in counts.items():
            quick, slow = self._faded((layer, expert))
            self._averages[layer, expert] = (
                quick + settings.quick * count / rows,
                slow + settings.slow * count / rows,
                now,
            )

    def score(self, key: ExpertId) -> float:
        quick, slow = self._faded(key)
        return quick + self._settings.slow_weight * slow

    def prefers(self, newcomer: ExpertId, resident: ExpertId) -> bool:
        return self.score(newcomer) > self.score(resident) * (1 + self._settings.margin)

    def _faded(self, key: ExpertId) -> tuple[float, float]:
        quick, slow, then = self._averages.get(key, (0.0, 0.0, 0))
        ticks = self._clocks[key[0]] - then
        return quick * (1 - self._settings.quick) ** ticks, slow * (1 - self._settings.slow) ** ticks
