"""Moves a CPU worker's experts between the checkpoint and its slots, and is the base for a GPU's."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from expertd.planner.slots import Slots
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertId, ExpertLayer, ExpertRegions
from expertd.worker.offload.cold import ColdExperts
from expertd.worker.offload.page_cache import PageCache
from expertd.worker.offload.policy import EvictionPolicy
from expertd.worker.offload.slot_layout import expert_in, read_into
from expertd.worker.offload.staging import StagedExperts
from expertd_kernels import AnyShare, Expert, Host, Kernels
from expertd_kernels.memory import release, reserve
from expertd_kernels.native import repacked_expert

LOADERS = 2
_DISK_READERS = 8


def _loaders(count: int, bind_thread: Callable[[], None]) -> ThreadPoolExecutor:
    def start(cores: set[int]) -> None:
        os.sched_setaffinity(0, cores)  # It starts from the computing thread, and must not inherit its core.
        bind_thread()

    return ThreadPoolExecutor(count, "loader", start, (os.sched_getaffinity(0),))


class TableMover(ABC):
    """A `Mover` whose slots the kernels find through their tables."""

    cold: ColdExperts | None = None
    page_cache: PageCache | None = None

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: Sequence[ExpertLayer],
        kernels: Kernels,
        slots: Slots,
        bind_thread: Callable[[], None] = lambda: None,
    ) -> None:
        """Each thread calls `bind_thread` before it uses the device."""
        self.bind_thread = bind_thread
        self.tables = [kernels.expert_table(layer.shape, layer.encodings) for layer in layers]
        for table in self.tables:
            table.warm_up()
        self.pinned: dict[ExpertId, Host] = {}
        self._checkpoint, self._layers, self.slots = checkpoint, layers, slots
        self._loaders = _loaders(LOADERS, bind_thread)

    def install(self, key: ExpertId, slot: int) -> None:
        self.tables[key[0]].put(key[1], self._expert(slot, self._regions(key)))

    def remove(self, key: ExpertId) -> None:
        self.tables[key[0]].drop(key[1])

    @abstractmethod
    def load(self, key: ExpertId, slot: int) -> Future[None]: ...

    @abstractmethod
    def release(self, slots: Sequence[int]) -> None: ...

    @abstractmethod
    def computes_cold(self, rows: int) -> bool: ...

    @abstractmethod
    def download(self, share: AnyShare, *, may_miss: bool) -> tuple[Host, Host | None]:
        """A share's pairs on the host, and its rows if the CPU may need them, in one wait at most."""

    @abstractmethod
    def pin(self, keys: Sequence[ExpertId]) -> Iterator[None]:
        """Holds as many of these as it can, and no others, in a tier between the slots and the checkpoint.

        It pauses after each that it reads, so that calls can go on.
        """

    @abstractmethod
    def _expert(self, slot: int, regions: ExpertRegions) -> Expert: ...

    def _regions(self, key: ExpertId) -> ExpertRegions:
        return self._layers[key[0]].experts[key[1]]


class HostMover(TableMover):
    """All slots in one slab of huge pages. A miss is cheaper to compute in place, where it can be."""

    cold: StagedExperts
    page_cache: PageCache

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: Sequence[ExpertLayer],
        kernels: Kernels,
        slots: Slots,
        policy: EvictionPolicy,
    ) -> None:
        super().__init__(checkpoint, layers, kernels, slots)
        self.page_cache = PageCache(checkpoint, layers, policy)
        self._readers = _loaders(_DISK_READERS, self.bind_thread)
        self.cold = StagedExperts(checkpoint, layers, kernels, self.tables, self.page_cache, self._readers)
        self._kernels = kernels
        self._in_place = all(layer.readable_in_place for layer in layers)
        self._slab = reserve(slots.nbytes, huge_pages=True)
        self._loaded: dict[int, Expert] = {}  # by slot, until it is installed
        self.resident = np.zeros((len(layers), max(len(layer.experts) for layer in layers)), np.bool_)

    def install(self, key: ExpertId, slot: int) -> None:
        """A page cache that is short of room keeps no second copy."""
        super().install(key, slot)
        self.resident[key] = True
        self.page_cache.drop(key)

    def remove(self, key: ExpertId) -> None:
        super().remove(key)
        self.resident[key] = False
        self.cold.forget(key)

    def load(self, key: ExpertId, slot: int) -> Future[None]:
        direct = None if key in self.page_cache else self.page_cache.bypass
        threads, source = (self._readers, direct) if direct else (self._loaders, self._checkpoint)
        return threads.submit(self._fill, slot, self._regions(key), source)

    def release(self, slots: Sequence[int]) -> None:
        """Neighbours go together, since slots do not end where pages do."""
        empty = set(slots)
        firsts = sorted(slot for slot in empty if slot - 1 not in empty)
        for first, last in zip(firsts, sorted(slot for slot in empty if slot + 1 not in empty), strict=True):
            release(self._slab[self.slots.span(first).start : self.slots.span(last).stop])
        if len(empty) == self.slots.capacity:
            self.cold.free_memory()

    def computes_cold(self, rows: int) -> bool:
        return self._in_place or bool(self.page_cache.bypass)

    def download(self, share: AnyShare, *, may_miss: bool) -> tuple[Host, Host | None]:
        return self._kernels.download(share.pairs), self._kernels.download(share.x)

    def pin(self, keys: Sequence[ExpertId]) -> Iterator[None]:
        return iter(())  # the page cache is that tier

    def _expert(self, slot: int, regions: ExpertRegions) -> Expert:
        return self._loaded.pop(slot)

    def _fill(self, slot: int, regions: ExpertRegions, source: Checkpoint) -> None:
        read_into(memory := self._slab[self.slots.span(slot)], regions, source)
        self._loaded[slot] = repacked_expert(self._kernels, expert_in(memory, regions))
