"""One share on its way through the cache, which may compute its experts in several parts."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from expertd.worker.mover import TableMover
from expertd_kernels import Array, Host, Kernels, Share


class Call:
    def __init__(
        self, kernels: Kernels, mover: TableMover, layer: int, share: Share, out: Host | None
    ) -> None:
        self._kernels, self._cold, self._table = kernels, mover.cold, mover.tables[layer]
        self._layer, self._x, self._out = layer, share.x, out
        self._pairs = kernels.download(share.pairs).copy()  # the router can still write the original
        self._whole: Array | None = None
        ids, experts = self._pairs[1], self._table.shape.experts
        if len(ids) and not -1 <= ids.min() <= ids.max() < experts:
            raise ValueError(f"there is no expert {ids[(ids < -1) | (ids >= experts)][0]} in layer {layer}")
        self.counts: Host = np.bincount(ids + 1, minlength=experts + 1)[1:]

    def compute(self, experts: list[int]) -> None:
        if len(experts) == np.count_nonzero(self.counts):
            self._whole = self._kernels.experts(Share(self._x, self._pairs), self._table, self._out)
        else:
            self._part(experts, lambda pairs: self._kernels.experts(Share(self._x, pairs), self._table))

    def compute_cold(self, experts: list[int]) -> None:
        cold, x = self._cold, self._kernels.download(self._x)
        assert cold
        waves = cold.waves(experts)
        for wave, following in zip(waves, [*waves[1:], []], strict=True):
            cold.prefetch([(self._layer, expert) for expert in following])
            self._part(wave, lambda pairs: self._kernels.upload(cold.compute(self._layer, wave, x, pairs)))  # noqa: B023

    def result(self) -> Array:
        if self._whole is not None:
            return self._whole
        if self._out is not None:
            self._out[:] = self._kernels.download(self._parts)
        return self._parts

    @cached_property
    def _parts(self) -> Array:
        return self._kernels.zeros(self._pairs.shape[1], self._table.shape.out_width)

    def _part(self, experts: list[int], run: Callable[[Host], Array]) -> None:
        wanted = np.zeros(len(self.counts) + 1, bool)  # id -1 reads the spare entry
        wanted[experts] = True
        chosen = np.flatnonzero(wanted[self._pairs[1]])
        self._parts[self._kernels.upload(chosen)] = run(self._pairs.take(chosen, axis=1))
