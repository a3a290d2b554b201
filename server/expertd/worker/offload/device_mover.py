"""Moves a GPU worker's experts: from the checkpoint, through pinned host memory, to slots on the device.

Events order the copies and the kernels on the device. The computing thread waits for no copy, only for reads.
"""

import logging
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from expertd.planner.slots import ExpertSizes, Slots
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertId, ExpertLayer, ExpertRegions
from expertd.weights.regions import Region
from expertd.worker.offload.cold import ColdExperts
from expertd.worker.offload.mover import LOADERS, TableMover
from expertd.worker.offload.pinned import PinnedExperts
from expertd.worker.offload.rates import MANY_ROWS, MissRates
from expertd.worker.offload.slabs import Slabs
from expertd.worker.offload.slot_layout import expert_in, read_into
from expertd_kernels import PLAIN, AnyShare, Expert, Host, Kernels, Share
from expertd_kernels.interface import every_row_pairs
from expertd_kernels.memory import reserve
from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.streams import DeviceStreams, StreamEvent, synchronize

log = logging.getLogger("expertd.worker")
_TRIALS = 5
# A larger call gives each expert so many rows that the CPU would not repay the download of them.
_COLD_ROWS = 512


class DeviceMover(TableMover):
    """Also runs on the CPU, under Triton's interpreter."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: Sequence[ExpertLayer],
        kernels: Kernels,
        slots: Slots,
        host_bytes: int,
    ) -> None:
        self._device, self._streams = kernels.device, DeviceStreams(kernels.device)
        super().__init__(checkpoint, layers, kernels, slots, self._streams.bind_thread)
        self.cold_rows = 0  # the most rows of a call in which the CPU takes part
        self.rates: MissRates | None = None
        self._slabs = Slabs(slots, self._allocate)
        self._last_copy: dict[int, StreamEvent | None] = {}  # into or out of each slot

        sizes = ExpertSizes.of(layers)
        staging_bytes = LOADERS * sizes.largest
        self._host = PinnedExperts(
            self._streams, sizes.slots(max(host_bytes - staging_bytes, 0)), self._unpin
        )
        self.pinned = self._host.memory
        # A stream of their own lets the loaders reuse their buffers while many pinned experts are queued.
        self._staged = self._streams.copy_stream()
        self._staging: SimpleQueue[tuple[Host, StreamEvent | None]] = SimpleQueue()
        allocate = (
            self._streams.pinned_memory if host_bytes >= staging_bytes else partial(reserve, huge_pages=True)
        )
        for memory in allocate(staging_bytes).reshape(LOADERS, -1):
            self._staging.put((memory, None))

    def enable_cold(self, kernels: Kernels) -> None:
        """Times a read, a copy and these CPU kernels, which from now on take their share of the misses."""
        cold, key = ColdExperts(self._checkpoint, self._layers, kernels), (0, 0)  # for the measurement alone
        memory, last_copy = self._staging.get()
        synchronize(last_copy)
        read = _seconds(lambda: self._read(key, memory))
        cold.adopt(key, expert_in(memory, self._regions(key)))
        target, unused = self._allocate(self._regions(key).nbytes), self._streams.after_kernels()
        copy = _seconds(lambda: synchronize(self._staged.copy(target, memory, unused)))

        def compute(rows: int) -> float:
            x = np.zeros((rows, self._layers[0].shape.hidden_size), np.float32)
            return _seconds(lambda: cold.compute(0, [0], Share(x, every_row_pairs(rows))))

        self.rates = MissRates(copy, read / LOADERS, compute(1), compute(MANY_ROWS))
        message = "an expert is copied in %.0f µs, and computed on the CPU in %.0f µs"
        log.info(message, copy * 1e6, self.rates.one_row * 1e6)
        self.cold, self.cold_rows = ColdExperts(self._checkpoint, self._layers, kernels), _COLD_ROWS
        self._staging.put((memory, None))

    def download(self, share: AnyShare, *, may_miss: bool) -> tuple[Host, Host | None]:
        x: object = share.x if may_miss and self.computes_cold(len(share.x)) else None
        wanted = [share.pairs, x.float() if isinstance(x, Tensor) else x]
        tensors = [one for one in wanted if isinstance(one, Tensor)]
        fetched = iter(gpu.to_host(tensors) if tensors else [])
        pairs, rows = (next(fetched) if isinstance(one, Tensor) else one for one in wanted)
        return np.asarray(pairs), None if rows is None else np.asarray(rows)

    def load(self, key: ExpertId, slot: int) -> Future[None]:
        target = self._slabs.memory(slot)
        # Kernels that were launched on the slot's last expert may not have run yet, nor its write-back.
        after = self._streams.after_kernels(), self._last_copy.get(slot)
        if key not in self.pinned:
            return self._loaders.submit(self._load_from_disk, key, slot, target, *after)
        self._last_copy[slot] = self._host.upload(key, target, *after)
        queued = Future[None]()
        queued.set_result(None)
        return queued

    def install(self, key: ExpertId, slot: int) -> None:
        self._streams.kernels_wait_for(self._last_copy[slot])
        super().install(key, slot)

    def write_back(self, key: ExpertId, slot: int, expendable: Iterable[ExpertId] = ()) -> None:
        """Pins an expert that is about to be evicted, if need be in the place of an expendable one."""
        if key not in self.pinned and self._host.make_room(key, expendable):
            self._last_copy[slot] = self._host.download(key, self._slabs.memory(slot), self._last_copy[slot])

    def release(self, slots: Sequence[int]) -> None:
        unused = self._slabs.unused(set(slots))
        for slab in unused:
            for slot in slab:  # torch gives freed memory to later kernels, and knows nothing of these copies
                self._streams.kernels_wait_for(self._last_copy.pop(slot, None))
            self._slabs.free(slab)
        if unused:
            self._streams.release_device_memory()

    def computes_cold(self, rows: int) -> bool:
        return rows <= self.cold_rows

    def cpu_can_read(self, key: ExpertId) -> bool:
        if key in self.pinned:
            return not self._host.is_arriving(key)
        return self._layers[key[0]].readable_in_place

    def show_to_cpu(self, key: ExpertId) -> None:
        """Points the CPU kernels at an expert's pinned copy, if it has one."""
        if self.cold and key in self.pinned and not self.cold.has_adopted(key):
            self.cold.adopt(key, expert_in(self.pinned[key], self._regions(key)))

    def pin(self, keys: Sequence[ExpertId]) -> Iterator[None]:
        return self._host.hold(keys, self._read)

    def _unpin(self, key: ExpertId) -> None:
        if self.cold and self.cold.has_adopted(key):
            self.cold.forget(key)

    def _read(self, key: ExpertId, memory: Host) -> None:
        read_into(memory, self._regions(key), self._checkpoint)

    def _load_from_disk(self, key: ExpertId, slot: int, target: Tensor, *after: StreamEvent | None) -> None:
        memory, last_copy = self._staging.get()
        try:
            synchronize(last_copy)
            self._read(key, memory)
            last_copy = self._last_copy[slot] = self._staged.copy(target, memory, *after)
        finally:
            self._staging.put((memory, last_copy))

    def _expert(self, slot: int, regions: ExpertRegions) -> Expert:
        def view(region: Region, memory: Tensor) -> Tensor:
            return (
                memory[: region.nbytes]
                .view(getattr(torch, region.format if region.format in PLAIN else "uint8"))
                .view(region.shape)
            )

        return expert_in(self._slabs.memory(slot), regions, view)

    def _allocate(self, size: int) -> Tensor:
        try:
            return self._streams.device_memory(size)
        except torch.OutOfMemoryError as error:
            raise ExpertdError(
                f"{self._device} has no room for more experts; lower --expert-memory"
            ) from error


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_TRIALS):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)
