"""Moves a GPU worker's experts: from the checkpoint, through pinned host memory, to slots on the device."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from expertd.planner.slots import ExpertSizes, Slots
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertId, ExpertLayer, ExpertRegions
from expertd.weights.regions import Region
from expertd.worker.offload.cold import ColdExperts
from expertd.worker.offload.mover import LOADERS, TableMover
from expertd.worker.offload.slot_layout import expert_in, read_into
from expertd_kernels import PLAIN, Expert, Host, Kernels, Share
from expertd_kernels.memory import reserve

log = logging.getLogger("expertd.worker")
# Device memory comes and goes in slabs of about this size.
_SLAB_BYTES = 256 << 20
_TRIALS, _MANY_ROWS = 5, 32


def max_cold_rows(copy: float, one_row: float, many_rows: float) -> int:
    """Takes measured seconds. The CPU is memory-bound at first, and then takes longer with each row."""
    return 0 if one_row >= copy else max(int(_MANY_ROWS * copy / many_rows), 1)


class DeviceMover(TableMover):
    """Also runs on the CPU, under Triton's interpreter, where only streams and pinning are left out."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: Sequence[ExpertLayer],
        kernels: Kernels,
        slots: Slots,
        host_bytes: int,
    ) -> None:
        super().__init__(checkpoint, layers, kernels, slots)
        self.cold_rows = 0
        self._device = torch.device(kernels.device)
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._slabs: dict[range, torch.Tensor] = {}

        # One slab, pinned where it lies: torch's own pinned allocator rounds each size up to a power of two.
        sizes = ExpertSizes.of(layers)
        self._host_slots = sizes.slots(max(host_bytes - LOADERS * sizes.largest, 0))
        self._host = reserve(self._host_slots.nbytes + LOADERS * sizes.largest, huge_pages=True)
        if self._stream and host_bytes >= self._host.nbytes:
            runtime: Any = torch.cuda.cudart()
            torch.cuda.check_error(
                runtime.cudaHostRegister(self._host.ctypes.data, self._host.nbytes, 1)
            )  # portable
        self._spare = {
            pool.size: [self._host[self._host_slots.span(slot)] for slot in pool.slots]
            for pool in self._host_slots.pools
        }
        self._staging: SimpleQueue[Host] = SimpleQueue()
        for memory in self._host[self._host_slots.nbytes :].reshape(LOADERS, -1):
            self._staging.put(memory)

    def enable_cold(self, kernels: Kernels) -> None:
        """Measures how many rows these CPU kernels compute in the time of one copy. No slot is in use yet."""
        cold = ColdExperts(self._checkpoint, self._layers, kernels)  # for the measurement alone
        key = 0, 0
        hidden_size = self._layers[0].shape.hidden_size
        memory = self._staging.get()
        read_into(memory, self._regions(key), self._checkpoint)
        cold.adopt(key, expert_in(memory, self._regions(key)))

        def compute(rows: int) -> float:
            x, pairs = (
                np.zeros((rows, hidden_size), np.float32),
                np.array([range(rows), [0] * rows], np.int32),
            )
            return _seconds(lambda: cold.compute(0, [0], Share(x, pairs)))

        copy = _seconds(lambda: self._copy(memory, self._memory(self.slots.of_layer[0].slots[0]), None))
        self.cold_rows = max_cold_rows(copy, compute(1), compute(_MANY_ROWS))
        log.info(
            "an expert is copied in %.0f µs; one with up to %d rows runs on the CPU",
            copy * 1e6,
            self.cold_rows,
        )
        self.cold = ColdExperts(self._checkpoint, self._layers, kernels)
        self._staging.put(memory)

    def load(self, key: ExpertId, slot: int) -> Future[None]:
        target = self._memory(slot)
        # Kernels that were launched on the slot's last expert may not have run yet.
        unused = torch.cuda.current_stream(self._device).record_event() if self._stream else None
        return self._loaders.submit(self._load, key, target, unused)

    def release(self, slots: Sequence[int]) -> None:
        used = set(map(self._slab_of, set(range(self.slots.capacity)) - set(slots)))
        self._slabs = {held: slab for held, slab in self._slabs.items() if held in used}
        if self._stream:
            torch.cuda.empty_cache()

    def computes_cold(self, rows: int) -> bool:
        return rows <= self.cold_rows

    def releasable(self, idle: set[int], busy: set[int]) -> set[int]:
        """Only whole slabs are released, since an absent expert makes its layer wait for the device."""
        held = set(map(self._slab_of, busy))
        return {slot for slot in idle if self._slab_of(slot) not in held}

    def pin(self, keys: Sequence[ExpertId]) -> Iterator[None]:
        for key in self.pinned.keys() - set(keys):
            memory = self.pinned.pop(key)
            self._spare[memory.nbytes].append(memory)
            if self.cold:
                self.cold.forget(key)
        for key in keys:
            spare = self._spare[self._host_slots.of_layer[key[0]].size]
            if spare and key not in self.pinned:
                read_into(spare[-1], self._regions(key), self._checkpoint)
                self.pinned[key] = spare.pop()
                if self.cold:
                    self.cold.adopt(key, expert_in(self.pinned[key], self._regions(key)))
                yield

    def _load(self, key: ExpertId, target: torch.Tensor, unused: Any) -> None:
        if key in self.pinned:
            self._copy(self.pinned[key], target, unused)
            return
        memory = self._staging.get()
        try:
            read_into(memory, self._regions(key), self._checkpoint)
            self._copy(memory, target, unused)
        finally:
            self._staging.put(memory)

    def _copy(self, source: Host, target: torch.Tensor, unused: Any) -> None:
        """Copies on a stream of its own, so that kernels run meanwhile. Returns when the bytes are there."""
        size = min(len(source), len(target))  # either may be a slot for a larger expert
        source, target = source[:size], target[:size]
        if self._stream is None:
            target.copy_(torch.from_numpy(source))
            return
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._stream):
            if unused:
                self._stream.wait_event(unused)
            target.copy_(torch.from_numpy(source), non_blocking=True)
            self._stream.record_event().synchronize()

    def _expert(self, slot: int, regions: ExpertRegions) -> Expert:
        def view(region: Region, memory: torch.Tensor) -> torch.Tensor:
            return (
                memory[: region.nbytes]
                .view(getattr(torch, region.format if region.format in PLAIN else "uint8"))
                .view(region.shape)
            )

        return expert_in(self._memory(slot), regions, view)

    def _slab_of(self, slot: int) -> range:
        pool = self.slots.pool_of(slot)
        count = max(_SLAB_BYTES // pool.size, 1)
        first = pool.slots.index(slot) // count * count
        return pool.slots[first : first + count]

    def _memory(self, slot: int) -> torch.Tensor:
        held = self._slab_of(slot)
        if held not in self._slabs:
            try:
                shape = len(held), self.slots.pool_of(slot).size
                self._slabs[held] = torch.empty(shape, dtype=torch.uint8, device=self._device)
            except torch.OutOfMemoryError as error:
                raise ExpertdError(
                    f"{self._device} has no room for more experts; lower --expert-memory"
                ) from error
        return self._slabs[held][held.index(slot)]


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_TRIALS):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)
