"""Cuts a budget into slots. Layers whose experts have one size share a pool, so no slot is too large."""

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from expertd.runtime.errors import ExpertdError
from expertd.runtime.sizes import format_size
from expertd.weights.experts import ExpertLayer, slot_bytes


class Pool(NamedTuple):
    slots: range
    size: int  # of each
    offset: int  # of the first, if all pools lie in one piece of memory


class Slots:
    """Slots are numbered through the pools, from the smallest size to the largest."""

    def __init__(self, layer_sizes: Sequence[int], counts: Mapping[int, int]) -> None:
        """`counts` has the number of slots of each size."""
        self.capacity = self.nbytes = 0
        self.pools: list[Pool] = []
        for size, count in sorted(counts.items()):
            self.pools.append(Pool(range(self.capacity, self.capacity + count), size, self.nbytes))
            self.capacity += count
            self.nbytes += count * size
        self.of_layer = [next(pool for pool in self.pools if pool.size >= size) for size in layer_sizes]

    def pool_of(self, slot: int) -> Pool:
        return next(pool for pool in self.pools if slot in pool.slots)

    def span(self, slot: int) -> slice:
        slots, size, offset = self.pool_of(slot)
        start = offset + (slot - slots.start) * size
        return slice(start, start + size)


def streaming_slots(pool_slots: int, layer_experts: int) -> int:
    """The most that a GPU's prefill borrows: for this layer and the next, within a third of the pool."""
    return max(min(2 * layer_experts, pool_slots // 3), 1)


@dataclass(frozen=True)
class ExpertSizes:
    """For each layer, the size of a slot and the number of experts."""

    sizes: tuple[int, ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, layers: Sequence[ExpertLayer]) -> Self:
        return cls(tuple(slot_bytes([one]) for one in layers), tuple(len(one.experts) for one in layers))

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def largest(self) -> int:
        return max(self.sizes)

    def bytes_for(self, experts: int) -> int:
        """The budget that holds that many, if they come evenly from all layers."""
        return sum(size * count for size, count in self._share(experts).items())

    def bytes_for_placed(self, experts: int) -> int:
        """Adds room for a placement that rounds up in the layers of one size, and down in the others."""
        return self.bytes_for(min(experts + (len(self.sizes) if len(set(self.sizes)) > 1 else 0), self.count))

    def slots(self, budget: int | None) -> Slots:
        """Holds the same fraction of each size's experts. If one of each is too much, all slots are large."""
        if budget is None:
            return Slots(self.sizes, self._share(self.count))
        experts = bisect.bisect_right(range(1, self.count + 1), budget, key=self.bytes_for)
        return Slots(self.sizes, self._share(experts) if experts else {self.largest: budget // self.largest})

    def check(self, budget: int | None) -> None:
        if budget is not None and budget < self.largest:
            raise ExpertdError(
                f"--expert-memory is {format_size(budget)}, but one expert takes {format_size(self.largest)}"
            )

    def _share(self, experts: int) -> dict[int, int]:
        by_size = Counter[int]()
        for size, count in zip(self.sizes, self.counts, strict=True):
            by_size[size] += count
        return {size: -(-experts * count // self.count) for size, count in by_size.items()}
