"""A GPU worker's experts in pinned host memory, the tier between the device and the checkpoint."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor

from expertd.planner.slots import Pool, Slots
from expertd.weights.experts import ExpertId
from expertd.worker.offload.slabs import Slabs
from expertd_kernels import Host
from expertd_kernels.triton.streams import DeviceStreams, StreamEvent, synchronize


class PinnedExperts:
    """All its copies share one stream, so they need no events among themselves."""

    def __init__(self, streams: DeviceStreams, slots: Slots, on_drop: Callable[[ExpertId], None]) -> None:
        self.memory: dict[ExpertId, Host] = {}
        self._slots, self._on_drop = slots, on_drop
        self._stream = streams.copy_stream()
        self._slabs = Slabs(slots, streams.pinned_memory)
        self._free = {pool: list(pool.slots) for pool in slots.pools}  # heaps, so that few slabs are used
        self._slot_of: dict[ExpertId, int] = {}
        self._last_copy: StreamEvent | None = None
        self._arriving: dict[ExpertId, StreamEvent] = {}

    def is_arriving(self, key: ExpertId) -> bool:
        """Whether the device is still writing it, so that the host may not read it yet."""
        return key in self._arriving and not self._arriving[key].query()

    def upload(self, key: ExpertId, target: Tensor, *after: StreamEvent | None) -> StreamEvent | None:
        self._last_copy = self._stream.copy(target, self.memory[key], *after)
        return self._last_copy

    def download(self, key: ExpertId, source: Tensor, after: StreamEvent | None) -> StreamEvent | None:
        """Keeps an expert that is leaving the device. There must be room for it."""
        self._last_copy = self._stream.copy(self._vacancy(key), source, after)
        self._add(key)
        if self._last_copy:
            self._arriving[key] = self._last_copy
        return self._last_copy

    def make_room(self, key: ExpertId, expendable: Iterable[ExpertId]) -> bool:
        """Drops the first expendable expert of the same size, unless a slot is free."""
        pool = self._pool_of(key)
        if pool.slots and not self._free[pool]:
            held = (other for other in expendable if other in self.memory and self._pool_of(other) is pool)
            if other := next(held, None):
                self._drop(other)
        return bool(self._free[pool])

    def hold(self, keys: Sequence[ExpertId], read: Callable[[ExpertId, Host], None]) -> Iterator[None]:
        """Holds the first of these that fit, and no others. It pauses after each slow step."""
        taken, wanted = Counter[Pool](), list[ExpertId]()
        for key in keys:
            pool = self._pool_of(key)
            taken[pool] += 1
            if taken[pool] <= len(pool.slots):
                wanted.append(key)
        for key in self.memory.keys() - set(wanted):
            self._drop(key)
        for key in wanted:
            if key not in self.memory and self._free[self._pool_of(key)]:
                synchronize(self._last_copy)  # The slot's last expert may still be on its way.
                read(key, self._vacancy(key))
                self._add(key)
                yield
        while unused := self._slabs.unused({slot for free in self._free.values() for slot in free}):
            self._slabs.free(unused[0])
            yield

    def _pool_of(self, key: ExpertId) -> Pool:
        return self._slots.of_layer[key[0]]

    def _vacancy(self, key: ExpertId) -> Host:
        return self._slabs.memory(self._free[self._pool_of(key)][0])

    def _add(self, key: ExpertId) -> None:
        self.memory[key] = self._vacancy(key)
        self._slot_of[key] = heapq.heappop(self._free[self._pool_of(key)])

    def _drop(self, key: ExpertId) -> None:
        self._on_drop(key)
        del self.memory[key]
        self._arriving.pop(key, None)
        heapq.heappush(self._free[self._pool_of(key)], self._slot_of.pop(key))
