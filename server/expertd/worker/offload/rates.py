"""Shares a GPU worker's misses between copying and the CPU, so that both finish together."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

MANY_ROWS = 32
# One slow call, such as one that the system interrupted, must not keep all later ones from the CPU.
_MAX_SLOWDOWN, _SMOOTHING = 4.0, 0.1


class Miss(NamedTuple):
    expert: int
    rows: int
    pinned: bool


@dataclass
class MissRates:
    """The measured seconds that one expert takes."""

    copy: float  # from pinned memory to the device
    read: float  # from the page cache to pinned memory
    one_row: float  # on the CPU
    many_rows: float
    # The CPU was timed on one expert, which its cache may hold, and with nothing else running.
    slowdown: float = 1.0

    def on_cpu(self, miss: Miss) -> float:
        """The CPU is memory-bound at first, and then takes longer with each row."""
        return self.slowdown * max(self.one_row, self.many_rows * miss.rows / MANY_ROWS)

    def copied(self, miss: Miss) -> float:
        return self.copy if miss.pinned else self.copy + self.read

    def cpu_share(self, either: Sequence[Miss], copied: Sequence[Miss]) -> list[Miss]:
        """Those of `either` that the CPU should compute, while the rest and all of `copied` are copied."""
        order = sorted(either, key=lambda miss: self.on_cpu(miss) / self.copied(miss))
        total = sum(map(self.copied, [*either, *copied]))
        on_cpu = accumulate(map(self.on_cpu, order), initial=0.0)
        saved = accumulate(map(self.copied, order), initial=0.0)
        ends = [max(cpu, total - copies) for cpu, copies in zip(on_cpu, saved, strict=True)]
        return order[: ends.index(min(ends))]

    def observe(self, misses: Sequence[Miss], seconds: float) -> None:
        """The CPU took that long for these. A time that includes reading the checkpoint says nothing."""
        if all(miss.pinned for miss in misses):
            seen = self.slowdown * seconds / sum(map(self.on_cpu, misses))
            self.slowdown += _SMOOTHING * (min(seen, _MAX_SLOWDOWN) - self.slowdown)
