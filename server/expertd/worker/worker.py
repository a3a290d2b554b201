"""What a worker does, whether it has its own process or shares the router's."""

import contextlib
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Self

import numpy as np

from expertd.hardware.host import usable_cores
from expertd.planner.plan import WorkerLimits, slots_for
from expertd.rpc.stats import ExpertStats, WorkerStats
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertId, ExpertLayer, slot_bytes
from expertd.worker.benchmark import calls_on, run_call, sample_of
from expertd.worker.offload.cache import ExpertCache
from expertd.worker.offload.mover import HostMover, TableMover
from expertd.worker.offload.policy import EvictionPolicy
from expertd.worker.offload.split_call import SplitCall
from expertd.worker.usage import ExpertUsage
from expertd_kernels import Array, Host, Kernels, Share

_TENDING_SECONDS = 1.0
_STALE_ROUTING_SECONDS = 1.5  # until every router has heard of a new placement
_LOADED_AT_ONCE = 8  # between two calls
_MEASURING_SECONDS, _MEASURED_BYTES = 0.1, 128 << 20


class Worker:
    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: Sequence[ExpertLayer],
        kernels: Kernels,
        limits: WorkerLimits | None = None,
    ) -> None:
        self.kernels, self.shapes = kernels, [layer.shape for layer in layers]
        self._limits = limits = limits or WorkerLimits()
        self._keys = [
            (layer, expert) for layer, shape in enumerate(self.shapes) for expert in range(shape.experts)
        ]
        grid = len(layers), max(shape.experts for shape in self.shapes)
        self._slot_bytes = slot_bytes(layers)
        capacity = slots_for(limits.expert_memory, self._slot_bytes, len(self._keys))
        self.mover = _make_mover(checkpoint, layers, kernels, capacity, limits.host_memory)
        self._cache = ExpertCache(capacity, self.mover, EvictionPolicy(len(layers)))
        self._busy = threading.Lock()  # the cache takes one caller at a time
        self._rows, self._usage = [[0] * grid[1] for _ in layers], ExpertUsage(grid, time.monotonic())
        self._tallied = False
        self._placing = threading.Lock()
        self._placed: tuple[int, frozenset[ExpertId]] = 0, frozenset()  # with its version
        self._tidy_at = math.inf
        self._idled: set[ExpertId] = set()

    @classmethod
    def start(
        cls, checkpoint: Checkpoint, layers: Sequence[ExpertLayer], kernels: Kernels, limits: WorkerLimits
    ) -> Self:
        """A worker that tends its cache for the life of the process."""
        worker = cls(checkpoint, layers, kernels, limits)

        def tend_for_ever() -> None:
            while True:
                time.sleep(_TENDING_SECONDS)
                worker.tend(time.monotonic())

        threading.Thread(target=tend_for_ever, name="tending", daemon=True).start()
        return worker

    @property
    def is_warm(self) -> bool:
        return self._placed[0] > 0

    def compute(self, layer: int, share: Share, out: Host | None = None) -> Array:
        with self._busy:
            table, resident = self.mover.tables[layer], self.mover.resident[layer]
            if not isinstance(share.pairs, np.ndarray):
                if len(resident) == table.shape.experts:
                    self._tallied = True  # the device counts this call, and the host never waits to see it
                    return self.kernels.experts(share, table, out)
            elif self._cache.is_calm and (needed := set(ids := share.pairs[1].tolist())) <= resident:
                y, rows = self.kernels.experts(share, table, out), self._rows[layer]
                self._cache.hits += len(needed)
                for expert in ids:
                    rows[expert] += 1
                return y
            call = SplitCall(self.kernels, self.mover, layer, share, out)
            self._cache.run(layer, call.counts, len(share.x), call.compute)
            for expert, count in call.counts.items():
                self._rows[layer][expert] += count
            return call.result()

    def wait_for_calls(self) -> None:
        """Returns once the call that is under way, if there is one, has ended."""
        with self._busy:
            pass

    def load(self, experts: Sequence[ExpertId]) -> None:
        """Holds as many of these as fit, and no others. Calls go on meanwhile."""
        placed = frozenset(experts)
        if unknown := placed - set(self._keys):
            raise ValueError("there is no expert {1} in layer {0}".format(*min(unknown)))
        with self._placing:
            self._idled &= placed
            self._hold(list(experts))
            version, before = self._placed
            self._placed = version + (placed != before or not version), placed
            self._tidy_at = time.monotonic() + _STALE_ROUTING_SECONDS

    def measure(self) -> float:
        """The seconds that a resident expert takes. It changes no count, and calls go on meanwhile."""
        with self._placing, ThreadPoolExecutor(1) as thread:  # the CPU kernels pin their caller
            return thread.submit(self._measure).result()

    def tend(self, now: float) -> None:
        """Notes which experts have been used, and offloads those that have been idle for too long."""
        self._usage.update(self._totals()[1], now)
        if now >= self._tidy_at and self._placing.acquire(blocking=False):
            with self._busy:  # calls under the last placement may have loaded its experts again
                self._tidy_at = math.inf
                self._cache.offload(self._cache.slots.keys() - self._placed[1])
            self._placing.release()
        if self._limits.idle_offload:
            idle = self._usage.last_used <= now - self._limits.idle_offload
            if any(idle[key] for key in list(self._cache.slots)):
                with self._busy:
                    idle &= self._usage.is_current(self._totals()[1])
                    slots = self._cache.slots
                    unused = {slot for key, slot in slots.items() if idle[key]}
                    emptied = self.mover.releasable(unused, set(slots.values()) - unused)
                    offloaded = [key for key, slot in slots.items() if slot in emptied]
                    self._idled.update(offloaded)
                    self._cache.offload(offloaded)

    def stats(self) -> WorkerStats:
        """Takes no lock, since it is the heartbeat."""
        cache, mover, cold, (unseen_hits, rows) = self._cache, self.mover, self.mover.cold, self._totals()
        return WorkerStats(
            resident_experts=len(cache.slots),
            resident_bytes=mover.resident_bytes,
            rows=int(rows.sum()),
            hits=cache.hits + unseen_hits,
            misses=cache.misses,
            capacity=cache.capacity,
            budget_bytes=cache.capacity * self._slot_bytes,
            pinned_bytes=len(mover.pinned) * self._slot_bytes,
            evictions=cache.evictions,
            loaded_bytes=mover.bytes_loaded,
            cold_bytes=cold.bytes_computed if cold else 0,
            stalled_seconds=cache.stalled_seconds + (cold.stalled_seconds if cold else 0),
            placement=self._placed[0],
        )

    def experts(self) -> ExpertStats:
        fast = "ram" if self.kernels.device == "cpu" else "gpu"
        slots, pinned = self._cache.slots, self.mover.pinned
        tiers = [fast if key in slots else "pinned" if key in pinned else "disk" for key in self._keys]
        rows, load = self._totals()[1].tolist(), self._usage.load.tolist()
        version, placed = self._placed
        return ExpertStats(
            tiers,
            [rows[n][e] for n, e in self._keys],
            [load[n][e] for n, e in self._keys],
            [key in placed for key in self._keys],
            version,
        )

    def _hold(self, order: list[ExpertId]) -> None:
        if len(order) > self._cache.capacity:
            order.sort(key=lambda key: key[1])  # some of every layer
        with self._busy:
            self._cache.offload(self._cache.slots.keys() - set(order))
        pinning = self.mover.pin(order[self._cache.capacity :] + order[: self._cache.capacity])
        done = False
        while not done:
            with self._busy:
                done = len(list(islice(pinning, _LOADED_AT_ONCE))) < _LOADED_AT_ONCE
        missing = [key for key in order if key not in self._cache.slots and key not in self._idled]
        touched = tuple(np.array(missing).T)
        for first in range(0, len(missing), _LOADED_AT_ONCE):
            with self._busy:
                self._usage.last_used[touched] = time.monotonic()
                self._cache.fill(missing[first : first + _LOADED_AT_ONCE])

    def _measure(self) -> float:
        cache, count = self._cache, max(_MEASURED_BYTES // self._slot_bytes, 1)
        with self._busy:
            borrowed = [] if cache.slots else sample_of(self._keys, count)
            cache.fill(borrowed)
            self.mover.bytes_loaded -= self.mover.resident_bytes * bool(borrowed)
            calls = calls_on(sample_of(cache.slots, count))
        # All but the waits for the lock counts, since a throttled process is stopped at any point.
        experts, waited, began = 0, 0.0, time.perf_counter()
        while not experts or time.perf_counter() < began + _MEASURING_SECONDS:
            (layer, wanted), asked = next(calls), time.perf_counter()
            with self._busy:
                waited += time.perf_counter() - asked
                if cache.slots.keys() >= {(layer, expert) for expert in wanted}:
                    run_call(self.kernels, self.mover.tables[layer], wanted)
                    experts += len(wanted)
                else:  # evicted meanwhile
                    cache.fill([] if cache.slots else self._keys[:1])
                    calls = calls_on(sample_of(cache.slots, count))
            time.sleep(0)  # so that a waiting call gets the lock
        seconds = time.perf_counter() - began - waited
        with self._busy:
            evictions = cache.evictions
            cache.offload(borrowed)
            cache.evictions = evictions
        return seconds / experts

    def _totals(self) -> tuple[int, Host]:
        """The hits that only the device has counted, and every expert's rows."""
        hits, rows = 0, np.array(self._rows)
        for layer, table in enumerate(self.mover.tables if self._tallied else []):
            calls, pairs = table.tally().T
            hits += int(calls.sum())
            rows[layer, : len(pairs)] += pairs
        return hits, rows


def _make_mover(
    checkpoint: Checkpoint, layers: Sequence[ExpertLayer], kernels: Kernels, capacity: int, host_bytes: int
) -> TableMover:
    if kernels.host_weights:
        return HostMover(checkpoint, layers, kernels, capacity)
    from expertd.worker.offload.device_mover import DeviceMover

    mover = DeviceMover(checkpoint, layers, kernels, capacity, host_bytes)
    if capacity < sum(len(layer.experts) for layer in layers) and all(
        one.readable_in_place for one in layers
    ):
        with contextlib.suppress(ImportError):  # a bare checkout has no build of the CPU kernels
            from expertd_kernels.cpu import CpuKernels

            mover.enable_cold(CpuKernels(usable_cores()))
    return mover
