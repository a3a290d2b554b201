"""The experts that a worker has in memory."""

import heapq
from collections.abc import Sequence

from expertd.models.checkpoint import Checkpoint, Region
from expertd.models.experts import ExpertId, ExpertLayer
from expertd_kernels import Expert, Host, Kernels, Weight
from expertd_kernels.memory import release, reserve


class ExpertStore:
    """Equal slots in one slab, filled from the bottom, so that huge pages waste nothing."""

    def __init__(self, checkpoint: Checkpoint, layers: Sequence[ExpertLayer], kernels: Kernels) -> None:
        self.tables = [kernels.expert_table(layer.shape, layer.format) for layer in layers]
        for table in self.tables:
            table.warm_up()
        self._copied = kernels.device != "cpu"  # then the slab only stages an expert
        self.slots: dict[ExpertId, int] = {}
        self.resident_bytes = 0
        self._checkpoint, self._layers = checkpoint, layers
        sizes = [sum(_padded(region) for region in e if region) for layer in layers for e in layer.experts]
        self._slot_bytes = max(sizes)
        self._slab = reserve(len(sizes) * self._slot_bytes, huge_pages=True)
        self._free = list(range(len(sizes)))

    @property
    def complete(self) -> bool:
        return not self._free

    def load(self, key: ExpertId) -> None:
        layer, index = key
        regions = self._layers[layer].experts[index]
        memory = self._memory(0 if self._copied else self._free[0])

        def read(region: Region) -> Weight:
            nonlocal memory
            values, memory = self._checkpoint.read(region, memory), memory[_padded(region) :]
            return Weight(values, region.format)

        self.tables[layer].put(
            index, Expert(read(regions.gate) if regions.gate else None, read(regions.up), read(regions.down))
        )
        self.slots[key] = heapq.heappop(self._free)
        self.resident_bytes += regions.nbytes

    def drop(self, key: ExpertId) -> None:
        layer, index = key
        self.tables[layer].drop(index)
        slot = self.slots.pop(key)
        release(self._memory(slot))
        heapq.heappush(self._free, slot)
        self.resident_bytes -= self._layers[layer].experts[index].nbytes

    def _memory(self, slot: int) -> Host:
        return self._slab[slot * self._slot_bytes : (slot + 1) * self._slot_bytes]


def _padded(region: Region) -> int:
    return (region.nbytes + 63) & -64
