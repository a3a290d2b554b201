"""Computes a share's experts through the expert cache, and counts each expert's rows."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from expertd.hardware.devices import check_device
from expertd.weights.experts import expert_ids
from expertd.worker.fetching.supply import ExpertSupply
from expertd.worker.native_calls import NativeCalls
from expertd.worker.offload.cache import ExpertCache
from expertd.worker.offload.mover import TableMover
from expertd.worker.offload.split_call import SplitCall
from expertd_kernels import AnyShare, Array, ExpertTable, Host, Kernels


class ExpertExecutor:
    def __init__(
        self,
        kernels: Kernels,
        cache: ExpertCache,
        mover: TableMover,
        supply: ExpertSupply,
        native: NativeCalls | None = None,
    ) -> None:
        self.kernels, self.native = kernels, native
        self.tables = mover.tables
        self.shapes = [table.shape for table in mover.tables]
        self.on_work: Callable[[], None] | None = None  # runs under the cache's lock, before each call
        self._cache, self._mover, self._supply = cache, mover, supply
        self._rows = [[0] * max(shape.experts for shape in self.shapes) for _ in self.shapes]
        self._device_has_counted = self._is_held = False
        self._tallies: list[Host] = []
        self._keys = expert_ids([shape.experts for shape in self.shapes])
        self._checked, self._holds_all = (-1, b""), False

    @property
    def wants_every_call(self) -> bool:
        return self._cache.is_observing or self.on_work is not None

    def compute(self, layer: int, share: AnyShare, out: Host | None = None) -> Array:
        cache, table, rows = self._cache, self._mover.tables[layer], self._rows[layer]
        with cache.lock:
            is_probe = self.on_work is not None and not share.on_device and (share.pairs[1] < 0).all()
            self._begin_work(is_probe=bool(is_probe))
            may_miss = True
            if share.on_device:
                if cache.residents_in(layer) == table.shape.experts:
                    self._device_has_counted = True  # so that the host never waits to see the pairs
                    return self.kernels.experts(share, table, out)
            elif cache.hit_all(layer, set(ids := share.pairs[1].tolist())):
                y = self.kernels.experts(share, table, out)
                for expert in ids:
                    rows[expert] += 1
                return y
            else:
                may_miss = not cache.holds(layer, set(ids) - {-1})
            call = SplitCall(self.kernels, self._mover, layer, share, out, may_miss=may_miss)
            misses = ((layer, expert) for expert in call.counts if (layer, expert) not in cache)
            with self._supply.holding(misses, for_call=True):
                cache.run(layer, call.counts, len(share.x), call.compute)
            for expert, count in call.counts.items():
                rows[expert] += count
            return call.result()

    @contextlib.contextmanager
    def holding(self, owned: Host) -> Iterator[Sequence[ExpertTable] | None]:
        """Gives each layer's table if the experts in bool `owned[N]` are all resident, and keeps them so."""
        with self._cache.lock:
            self._begin_work()
            state = self._cache.version, owned.tobytes()
            if state != self._checked:
                self._checked, self._holds_all = state, self._are_resident(owned)
                for table in self._mover.tables:
                    table.flush()
            if self._holds_all:
                self._device_has_counted = self._is_held = True
                try:
                    yield self._mover.tables
                finally:
                    self._is_held = False
                return
        yield None

    def _begin_work(self, *, is_probe: bool = False) -> None:
        self._mover.bind_thread()
        if self.on_work and not is_probe:
            self.on_work()

    def _are_resident(self, owned: Host) -> bool:
        return all(key in self._cache for key in itertools.compress(self._keys, owned.tolist()))

    def wait_for_calls(self) -> None:
        """Returns once the call that is under way, if there is one, has ended, and the device answers."""
        with self._cache.lock:
            self._mover.bind_thread()
            check_device(self.kernels)

    def totals(self, *, at_once: bool = False) -> tuple[int, Host]:
        """Returns the hits that the cache has not counted, and each expert's rows `[layers, experts]`.

        `at_once` takes the last tallies during a step, which may be stuck until another worker is found dead.
        """
        if self._device_has_counted and not (at_once and self._is_held):
            self._tallies = [table.tally() for table in self._mover.tables]
        hits, rows = 0, np.array(self._rows)
        for layer, tally in enumerate(self.native.counts if self.native else self._tallies):
            calls, pairs = tally.T
            hits += int(calls.sum())
            rows[layer, : len(pairs)] += pairs
        return hits, rows
