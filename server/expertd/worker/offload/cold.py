"""Computes experts on the CPU where they lie: in the checkpoint, or in a GPU worker's pinned memory.

The kernel reads the file in pieces that fit the processor's cache. Mapping and unmapping the same bytes
takes longer, and would turn a failed read into SIGBUS.
"""

import os
import resource
from collections.abc import Sequence

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertId, ExpertLayer, experts_in_wave, slot_bytes
from expertd.weights.regions import Region
from expertd_kernels import Expert, ExpertTable, Host, InFile, Kernels, Share

_READ_AHEAD_BYTES = 1 << 20  # Linux cuts a longer request short
# Asking ahead for bytes that the page cache has is not free, so it stops this long after the last disk read.
_PREFETCHING_WAVES = 16


def in_waves(experts: list[int], size: int) -> list[list[int]]:
    return [experts[first : first + size] for first in range(0, len(experts), size)]


class ColdExperts:
    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: Sequence[ExpertLayer],
        kernels: Kernels,
        tables: Sequence[ExpertTable] | None = None,
    ) -> None:
        """A CPU worker gives the `tables` of its resident experts, and calls `forget` when one leaves."""
        self.bytes_computed = 0
        self._checkpoint, self._layers, self._kernels = checkpoint, layers, kernels
        self._tables = tables or [kernels.expert_table(layer.shape, layer.encodings) for layer in layers]
        self._sizes = [layer.experts[0].nbytes for layer in layers]
        self._shards = [
            {checkpoint.shards[region.file] for expert in layer.experts for region in expert.regions}
            for layer in layers
        ]
        self._wave = experts_in_wave(slot_bytes(layers))
        self._prefetching, self._blocks_read = _PREFETCHING_WAVES, 0
        self._in_file: set[ExpertId] = set()
        self._in_memory: set[ExpertId] = set()

    @property
    def stalled_seconds(self) -> float:
        return sum(table.reading_seconds for table in self._tables)

    def adopt(self, key: ExpertId, expert: Expert) -> None:
        """From now on this expert is read from that memory."""
        self._tables[key[0]].put(key[1], expert)
        self._in_memory.add(key)
        self._in_file.discard(key)

    def has_adopted(self, key: ExpertId) -> bool:
        return key in self._in_memory

    def forget(self, key: ExpertId) -> None:
        """Its entry in the table is no longer to be trusted."""
        self._tables[key[0]].drop(key[1])
        self._in_memory.discard(key)
        self._in_file.discard(key)

    def shares(self, table: ExpertTable) -> bool:
        """Whether that table's resident experts are best computed in one kernel with the cold ones."""
        return table in self._tables and not self._prefetching

    def waves(self, layer: int, experts: list[int]) -> list[list[int]]:
        """Cuts them into waves so small that what is prefetched stays in the page cache until its use."""
        return in_waves(experts, self._wave)

    def prefetch(self, layer: int, wave: list[int]) -> None:
        """Starts the disk reading these experts."""
        for region in self._on_disk([(layer, expert) for expert in wave]) if self._prefetching else []:
            fd, end = self._checkpoint.shards[region.file].fd, region.offset + region.nbytes
            for at in range(region.offset, end, _READ_AHEAD_BYTES):
                os.posix_fadvise(fd, at, min(_READ_AHEAD_BYTES, end - at), os.POSIX_FADV_WILLNEED)

    def compute(self, layer: int, wave: list[int], share: Share[Host], out: Host | None = None) -> Host:
        keys, kernels = [(layer, expert) for expert in wave], self._kernels
        for key in keys:
            if key not in self._in_file and key not in self._in_memory:
                self._bind(key)
        try:
            y = kernels.download(
                kernels.experts(Share(kernels.upload(share.x), share.pairs), self._tables[layer], out)
            )
        except RuntimeError as error:
            raise ExpertdError(f"cannot read the checkpoint in {self._checkpoint.path}: {error}") from error
        finally:  # afterwards, so that a change during the read is seen too
            for shard in self._shards[layer]:
                shard.check_unchanged()
        before, self._blocks_read = self._blocks_read, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        self._prefetching = (
            _PREFETCHING_WAVES if self._blocks_read > before else max(self._prefetching - 1, 0)
        )
        self.bytes_computed += len(wave) * self._sizes[layer]
        return y

    def _on_disk(self, keys: Sequence[ExpertId]) -> list[Region]:
        experts = (self._layers[key[0]].experts[key[1]] for key in keys if key not in self._in_memory)
        return [region for regions in experts for region in regions.regions]

    def _bind(self, key: ExpertId) -> None:
        def in_file(region: Region) -> InFile:
            return InFile(self._checkpoint.shards[region.file].fd, region.offset, region.shape)

        regions = self._layers[key[0]].experts[key[1]]
        self._tables[key[0]].put(key[1], regions.bind(in_file, self._checkpoint.read))
        self._in_file.add(key)
