"""An embedding table that is too large to load, read a row at a time."""

import os

import numpy as np

from expertd.weights.checkpoint import Checkpoint
from expertd.weights.regions import StoredMatrix
from expertd_kernels import Host


class DiskTable:
    """Its shards have one format, and follow each other along the rows. They may share a `global_scale`."""

    def __init__(self, checkpoint: Checkpoint, shards: list[StoredMatrix]) -> None:
        first = shards[0]
        self._files = [checkpoint.shards[shard.values.file] for shard in shards]
        self._offsets = np.array([shard.values.offset for shard in shards])
        self._starts = np.cumsum([0, *(shard.shape[0] for shard in shards)])
        self._format, self._row_bytes = first.values.format, first.values.nbytes // first.shape[0]
        self._scale = checkpoint.read_floats(first.global_scale).item() if first.global_scale else 1.0

    def read(self, ids: Host) -> Host:
        """Those rows, in float32."""
        distinct, order = np.unique(ids, return_inverse=True)
        shards = np.searchsorted(self._starts, distinct, side="right") - 1
        offsets = self._offsets[shards] + (distinct - self._starts[shards]) * self._row_bytes
        places = [
            (self._files[shard], offset) for shard, offset in zip(shards, offsets.tolist(), strict=True)
        ]
        for file, offset in places:  # so that the disk has all the misses at once
            os.posix_fadvise(file.fd, offset, self._row_bytes, os.POSIX_FADV_WILLNEED)
        stored = np.empty((len(places), self._row_bytes), np.uint8)
        for (file, offset), row in zip(places, stored, strict=True):
            file.read(offset, row)
        rows: Host = self._format.widen(stored.view(self._format.storage))[order] * self._scale
        return rows
