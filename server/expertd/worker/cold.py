"""Computes experts on the CPU where they lie: in the checkpoint, or in a GPU worker's pinned memory.

The checkpoint is mapped, so a miss costs no copy. Its pages are unmapped again after each wave, and stay
only in the page cache, which the system takes back when it needs to.
"""

import ctypes
import errno
import mmap
import os
import time
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from expertd.errors import ExpertdError
from expertd.models.checkpoint import Checkpoint, Region
from expertd.models.experts import WAVE_BYTES, ExpertId, ExpertLayer, slot_bytes
from expertd_kernels import Expert, Host, Kernels, Share, Weight
from expertd_kernels.memory import HUGE_PAGE

_MADV_POPULATE_READ = 22
_READ_AHEAD_BYTES = 1 << 20  # Linux cuts a longer request short
# Python's own `madvise` holds the GIL, and a slow disk would then stop the heartbeat.
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class ColdExperts:
    def __init__(self, checkpoint: Checkpoint, layers: Sequence[ExpertLayer], kernels: Kernels) -> None:
        self.bytes_computed, self.stalled_seconds = 0, 0.0
        self._checkpoint, self._layers, self._kernels = checkpoint, layers, kernels
        self._tables = [kernels.expert_table(layer.shape, layer.format) for layer in layers]
        self._wave = max(WAVE_BYTES // slot_bytes(layers), 1)
        self._mapped: set[ExpertId] = set()
        self._in_memory: set[ExpertId] = set()

    def adopt(self, key: ExpertId, expert: Expert) -> None:
        """From now on this expert is read from that memory."""
        self._tables[key[0]].put(key[1], expert)
        self._in_memory.add(key)

    def forget(self, key: ExpertId) -> None:
        self._tables[key[0]].drop(key[1])
        self._in_memory.remove(key)
        self._mapped.discard(key)

    def waves(self, experts: list[int]) -> list[list[int]]:
        return [experts[first : first + self._wave] for first in range(0, len(experts), self._wave)]

    def prefetch(self, keys: Sequence[ExpertId]) -> None:
        """Has the disk start on the first wave of these."""
        for region in self._on_disk(keys[: self._wave]):
            for at in range(0, region.nbytes, _READ_AHEAD_BYTES):
                size = min(_READ_AHEAD_BYTES, region.nbytes - at)
                os.posix_fadvise(
                    self._checkpoint.shards[region.file].fd, region.offset + at, size, os.POSIX_FADV_WILLNEED
                )

    def compute(self, layer: int, wave: list[int], x: Host, pairs: Host) -> Host:
        keys, kernels = [(layer, expert) for expert in wave], self._kernels
        regions = self._on_disk(keys)
        self._check(regions)
        try:
            began = time.perf_counter()
            for key in set(keys) - self._mapped - self._in_memory:
                self._bind(key)
            for region in regions:
                self._populate(region)
            self.stalled_seconds += time.perf_counter() - began
            y = kernels.download(kernels.experts(Share(kernels.upload(x), pairs), self._tables[layer]))
        finally:
            for region in regions:  # a fault maps neighbouring pages too
                _madvise(*self._span(region, HUGE_PAGE), mmap.MADV_DONTNEED)
        self._check(regions)
        self.bytes_computed += sum(self._layers[layer].experts[expert].nbytes for expert in wave)
        return y

    @cached_property
    def _files(self) -> list[Host]:
        self._checkpoint.check_unchanged()
        return [
            np.frombuffer(mmap.mmap(shard.fd, 0, prot=mmap.PROT_READ), np.uint8)
            for shard in self._checkpoint.shards
        ]

    @cached_property
    def _addresses(self) -> list[int]:
        return [file.ctypes.data for file in self._files]

    def _on_disk(self, keys: Sequence[ExpertId]) -> list[Region]:
        experts = (
            self._layers[layer].experts[index]
            for layer, index in keys
            if (layer, index) not in self._in_memory
        )
        return [region for regions in experts for region in regions if region]

    def _bind(self, key: ExpertId) -> None:
        def weight(region: Region) -> Weight:
            return Weight(region.view(self._files[region.file][region.offset :]), region.format)

        gate, up, down = self._layers[key[0]].experts[key[1]]
        self._tables[key[0]].put(key[1], Expert(weight(gate) if gate else None, weight(up), weight(down)))
        self._mapped.add(key)

    def _populate(self, region: Region) -> None:
        """Reports a read that fails, where touching the page would kill the process."""
        failed = _madvise(*self._span(region, mmap.PAGESIZE), _MADV_POPULATE_READ)
        if failed and (cause := ctypes.get_errno()) != errno.EINVAL:  # Linux has it from 5.14 on
            self._check([region])
            raise ExpertdError(
                f"cannot read {self._checkpoint.shards[region.file].path}: {os.strerror(cause)}"
            )

    def _span(self, region: Region, unit: int) -> tuple[int, int]:
        """The address and size of the whole units that hold the region, within its file."""
        base, size = self._addresses[region.file], len(self._files[region.file])
        start = max((base + region.offset) & -unit, base)
        return start, min((base + region.offset + region.nbytes + unit - 1) & -unit, base + size) - start

    def _check(self, regions: list[Region]) -> None:
        for file in {region.file for region in regions}:
            self._checkpoint.shards[file].check_unchanged()
