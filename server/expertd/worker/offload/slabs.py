"""Slots whose memory comes and goes in slabs, on the device or on the host."""

from collections.abc import Callable, Container
from typing import Generic, TypeVar

from torch import Tensor

from expertd.planner.slots import Slots
from expertd_kernels import Host

SLAB_BYTES = 256 << 20

Memory = TypeVar("Memory", Tensor, Host)


class Slabs(Generic[Memory]):
    def __init__(self, slots: Slots, allocate: Callable[[int], Memory]) -> None:
        self._slots = slots
        self._allocate: Callable[[int], Memory] = allocate
        self._held: dict[range, Memory] = {}

    def __len__(self) -> int:
        return len(self._held)

    def memory(self, slot: int) -> Memory:
        """A slot's bytes. Its slab is allocated if it is not there."""
        pool = self._slots.pool_of(slot)
        count = max(SLAB_BYTES // pool.size, 1)
        first, index = divmod(pool.slots.index(slot), count)
        slab = pool.slots[first * count : (first + 1) * count]
        if slab not in self._held:
            self._held[slab] = self._allocate(len(slab) * pool.size)
        return self._held[slab][index * pool.size : (index + 1) * pool.size]

    def unused(self, empty: Container[int]) -> list[range]:
        """The slots of each slab that has only empty ones."""
        return [slab for slab in self._held if all(slot in empty for slot in slab)]

    def free(self, slab: range) -> None:
        del self._held[slab]
