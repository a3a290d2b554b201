"""One share on its way through the cache, which may compute its experts in several parts."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from expertd.worker.offload.mover import TableMover
from expertd_kernels import AnyShare, Array, Host, Kernels, Share


class SplitCall:
    def __init__(
        self,
        kernels: Kernels,
        mover: TableMover,
        layer: int,
        share: AnyShare,
        out: Host | None,
        *,
        may_miss: bool,
    ) -> None:
        self._kernels, self._cold, self._table = kernels, mover.cold, mover.tables[layer]
        self._layer, self._x, self._out = layer, share.x, out
        pairs, self._host_x = mover.download(share, may_miss=may_miss)
        self._pairs = pairs.copy()  # the router can still write the original
        self._whole: Array | None = None
        self.counts = Counter(self._pairs[1].tolist())
        del self.counts[-1]
        for expert in self.counts:
            if not 0 <= expert < self._table.shape.experts:
                raise ValueError(f"there is no expert {expert} in layer {layer}")

    def compute(self, resident: list[int], cold: list[int]) -> None:
        if not cold:
            self._part(resident, self._run_resident)
            return
        assert self._cold and self._host_x is not None
        waves, x = self._cold.waves(self._layer, cold), self._host_x
        self._cold.prefetch(self._layer, waves[0])
        beside = resident if self._cold.shares(self._table) else []
        if resident and not beside:
            self._part(resident, self._run_resident)
        for wave, following in zip(waves, [*waves[1:], []], strict=True):
            self._cold.prefetch(self._layer, following)
            self._part(beside + wave, partial(self._run_cold, wave, x))
            beside = []

    def result(self) -> Array:
        if self._whole is not None:
            return self._whole
        if self._out is not None:
            self._out[:] = self._kernels.download(self._parts)
        return self._parts

    @cached_property
    def _parts(self) -> Array:
        return self._kernels.zeros(self._pairs.shape[1], self._table.shape.output_size)

    def _run_resident(self, pairs: Host, out: Host | None) -> Array:
        return self._kernels.experts(Share(self._x, pairs), self._table, out)

    def _run_cold(self, wave: list[int], x: Host, pairs: Host, out: Host | None) -> Array:
        assert self._cold
        return self._kernels.upload(self._cold.compute(self._layer, wave, Share(x, pairs), out))

    def _part(self, experts: list[int], run: Callable[[Host, Host | None], Array]) -> None:
        if len(experts) == len(self.counts):
            self._whole = run(self._pairs, self._out)
            return
        wanted = np.zeros(self._table.shape.experts + 1, bool)  # id -1 reads the spare entry
        wanted[experts] = True
        chosen = np.flatnonzero(wanted[self._pairs[1]])
        self._parts[self._kernels.upload(chosen)] = run(self._pairs.take(chosen, axis=1), None)
