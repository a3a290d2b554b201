"""A CPU worker's cold experts. Those that the page cache has no room for are staged in memory instead.

They are read whole and many at once, while resident experts and the wave before compute.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Executor, Future, wait

from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import WAVE_BYTES, ExpertId, ExpertLayer, slot_bytes
from expertd.worker.offload.cold import ColdExperts, in_waves
from expertd.worker.offload.page_cache import PageCache
from expertd.worker.offload.slot_layout import expert_in, read_into
from expertd_kernels import ExpertTable, Host, Kernels, Share
from expertd_kernels.memory import release, reserve


class StagedExperts(ColdExperts):
    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: Sequence[ExpertLayer],
        kernels: Kernels,
        tables: Sequence[ExpertTable],
        page_cache: PageCache,
        readers: Executor,
    ) -> None:
        super().__init__(checkpoint, layers, kernels, tables)
        self._page_cache, self._readers = page_cache, readers
        size = slot_bytes(layers)
        self._staged_wave = max(WAVE_BYTES // 2 // size, 1)
        self._memory = memory = reserve(2 * self._staged_wave * size, huge_pages=True)
        self._free = [memory[start : start + size] for start in range(0, len(memory), size)][::-1]
        self._sources: dict[ExpertId, Checkpoint] = {}  # of those that this call stages
        self._reads: dict[ExpertId, tuple[Host, Future[None]]] = {}
        self._waited = 0.0

    @property
    def stalled_seconds(self) -> float:
        return super().stalled_seconds + self._waited

    def shares(self, table: ExpertTable) -> bool:
        return not self._sources and super().shares(table)

    def waves(self, layer: int, experts: list[int]) -> list[list[int]]:
        """The staged ones come last, and start to be read now."""
        self._release(list(self._reads))  # after a call that failed
        self._sources = {}
        if bypass := self._page_cache.bypass:
            for key in ((layer, expert) for expert in experts):
                if not self._page_cache.admits(key):
                    self._sources[key] = bypass
        if not self._layers[layer].readable_in_place:
            self._sources = {(layer, expert): self._checkpoint for expert in experts} | self._sources
        staged = in_waves([expert for _, expert in self._sources], self._staged_wave)
        for wave in staged[:2]:
            self.prefetch(layer, wave)
        return super().waves(layer, [one for one in experts if (layer, one) not in self._sources]) + staged

    def prefetch(self, layer: int, wave: list[int]) -> None:
        if not wave or (layer, wave[0]) not in self._sources:
            super().prefetch(layer, wave)
            return
        for key in ((layer, expert) for expert in wave if (layer, expert) not in self._reads):
            slot, regions = self._free.pop(), self._layers[layer].experts[key[1]]
            self._reads[key] = slot, self._readers.submit(read_into, slot, regions, self._sources[key])

    def compute(self, layer: int, wave: list[int], share: Share[Host], out: Host | None = None) -> Host:
        staged = [(layer, expert) for expert in wave if (layer, expert) in self._reads]
        try:
            for key in staged:
                (slot, read), began = self._reads[key], time.perf_counter()
                read.result()
                self._waited += time.perf_counter() - began
                self.adopt(key, expert_in(slot, self._layers[layer].experts[key[1]]))
            return super().compute(layer, wave, share, out)
        finally:
            for key in staged:
                self.forget(key)
            self._release(staged)

    def free_memory(self) -> None:
        """Between calls."""
        self._release(list(self._reads))
        release(self._memory)

    def _release(self, keys: Sequence[ExpertId]) -> None:
        for slot, read in map(self._reads.pop, keys):
            wait([read])
            self._free.append(slot)
