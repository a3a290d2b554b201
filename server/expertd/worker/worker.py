"""Puts a worker together, whether it has its own process or shares the router's, and reports on its parts."""

import logging
import resource
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, Self, cast

from expertd.hardware.gpus import usable_gpus
from expertd.hardware.host import usable_cores
from expertd.hardware.kernel_check import bench_for
from expertd.planner.plan import WorkerLimits, cores_for_each
from expertd.planner.slots import ExpertSizes
from expertd.rpc.stats import ExpertStats, WorkerStats
from expertd.runtime import watchdog
from expertd.runtime.watchdog import Activity, Look, WatchedLock
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertId, ExpertLayer, expert_ids
from expertd.worker import benchmark
from expertd.worker.compute import ExpertExecutor
from expertd.worker.expert_check import check_layers
from expertd.worker.fetching.supply import ExpertSupply
from expertd.worker.idle import IdleOffloader
from expertd.worker.native_calls import NativeCalls
from expertd.worker.offload.cache import ExpertCache
from expertd.worker.offload.mover import HostMover, TableMover
from expertd.worker.offload.policy import EvictionPolicy
from expertd.worker.shard import ExpertShard
from expertd_kernels import Kernels
from expertd_kernels.native import native

log = logging.getLogger("expertd.worker")
_HOUSEKEEPING_SECONDS = 1.0


class Worker:
    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: Sequence[ExpertLayer],
        kernels: Kernels,
        limits: WorkerLimits | None = None,
        supply: ExpertSupply | None = None,
    ) -> None:
        limits = limits or WorkerLimits()
        self._supply = supply = supply or ExpertSupply()
        self._experts = expert_ids([len(layer.experts) for layer in layers])
        sizes = ExpertSizes.of(layers)
        sizes.check(limits.expert_memory)
        slots = sizes.slots(limits.expert_memory)
        expert_bytes = [layer.experts[0].nbytes for layer in layers]
        policy = EvictionPolicy(len(layers))
        if kernels.host_weights:
            host = HostMover(checkpoint, layers, kernels, slots, policy)
            calls = NativeCalls(own, host) if (own := native(kernels)) else None
            self.mover: TableMover = host
            self._cache = ExpertCache(slots, host, policy, expert_bytes, calls.lock if calls else None)
            self.executor = ExpertExecutor(kernels, self._cache, host, supply, calls)
            self._idle = IdleOffloader(self._cache, self.executor, limits.idle_offload)
        else:  # These import torch, which a CPU worker does without.
            from expertd.worker.device_idle import DeviceIdleOffloader
            from expertd.worker.offload.device_cache import DeviceCache
            from expertd.worker.offload.device_mover import DeviceMover

            self.mover = mover = DeviceMover(checkpoint, layers, kernels, slots, limits.host_memory)
            if slots.capacity < sizes.count and (cpu := _cpu_kernels(kernels.device, limits.threads)):
                with supply.holding([(0, 0)]):  # the one that it times
                    mover.enable_cold(cpu)
            self._cache = cache = DeviceCache(slots, mover, policy, expert_bytes)
            self.executor = ExpertExecutor(kernels, cache, mover, supply)
            self._idle = DeviceIdleOffloader(cache, mover, self.executor, limits.idle_offload)
        self._shard = ExpertShard(self._cache, self.mover, self._idle, supply, limits.neighbours)
        self._instruction_set = _instruction_set(kernels)

    @classmethod
    def start(
        cls,
        checkpoint: Checkpoint,
        layers: Sequence[ExpertLayer],
        kernels: Kernels,
        limits: WorkerLimits,
        supply: ExpertSupply | None = None,
    ) -> Self:
        """Makes a worker that does its housekeeping for the life of the process."""
        if bench := bench_for(kernels):
            check_layers(bench, checkpoint, layers, limits.expert_memory, supply or ExpertSupply())
        worker = cls(checkpoint, layers, kernels, limits, supply)
        threading.Thread(target=worker._keep_house, name="housekeeping", daemon=True).start()
        return worker

    @property
    def is_warm(self) -> bool:
        return self._shard.placement.version > 0

    def load(self, experts: Sequence[ExpertId]) -> None:
        if unknown := set(experts) - set(self._experts):
            raise ValueError("there is no expert {1} in layer {0}".format(*min(unknown)))
        self.mover.bind_thread()
        self._shard.place(experts)

    def measure(self) -> float:
        candidates = sorted(self._shard.placement.experts or self._supply.share) or self._experts
        parts = self.executor.kernels, self._cache, self.mover, self._supply, candidates

        def run() -> float:
            with self._shard.changing:
                return benchmark.expert_seconds(*parts)

        # It has a thread of its own, since the CPU kernels pin their caller.
        with ThreadPoolExecutor(1, initializer=self.mover.bind_thread) as thread:
            return thread.submit(run).result()

    def activity(self, thread: threading.Thread | None = None) -> Activity:
        """That of the thread, or of the one that has the cache while it waits. By default, the latter's."""
        cache, cold, on_host = self._cache, self.mover.cold, self.executor.kernels.host_weights
        holder, fetching = cache.lock.holder, self._supply.progress
        if thread and thread is not holder and thread not in cache.lock.waiting:
            return watchdog.activity_of(thread, fetching, on_host=on_host)
        disk_reads = resource.getrusage(resource.RUSAGE_SELF).ru_inblock  # other threads load for it
        counters = cache.lock.turns, cache.version, cold.bytes_computed if cold else 0, disk_reads, fetching
        return watchdog.activity_of(holder, counters, on_host=on_host) if holder else Activity(hash(counters))

    def watch(self, timeout: float, has_router: Callable[[threading.Thread | None], bool]) -> None:
        """Ends the process if the holder of a lock stalls.

        A call may be waiting for its router's GPU, so it is left to that router until their link is cut.
        """

        def watch(what: str, lock: WatchedLock) -> None:
            def look() -> Look:
                return {lock.turns: self.activity(holder)} if (holder := lock.holder) else {}

            watchdog.watch(what, timeout, look, lambda: has_router(self._cache.lock.holder))

        watch("the worker's computing", self._cache.lock)
        watch("the worker's loading", self._shard.changing)

    def _keep_house(self) -> NoReturn:
        """A failure is logged once for as long as it repeats."""
        failure = ""
        while True:
            if self._idle.work_came.wait(_HOUSEKEEPING_SECONDS):
                self._idle.work_came.clear()
            try:
                self.housekeeping(time.monotonic())
                failure = ""
            except Exception as error:
                if repr(error) != failure:
                    log.exception("the worker's housekeeping failed, and will be tried again")
                failure = repr(error)

    def housekeeping(self, now: float) -> None:
        self.mover.bind_thread()
        self._shard.evict_strays(now)
        self._shard.load_wanted()
        self._shard.weigh_page_cache()
        if not self.executor.kernels.host_weights:  # On a CPU an absent expert costs only its own calls.
            self._shard.restore()
        self._idle.run(now)

    def stats(self) -> WorkerStats:
        """Takes no lock, since it is the heartbeat."""
        cache, mover, cold = self._cache, self.mover, self.mover.cold
        mover.bind_thread()
        device_hits, rows = self.executor.totals(at_once=True)
        return WorkerStats(
            resident_experts=len(cache),
            resident_bytes=cache.resident_bytes,
            rows=int(rows.sum()),
            hits=cache.hits + device_hits,
            misses=cache.misses,
            capacity=cache.capacity,
            budget_bytes=mover.slots.nbytes,
            pinned_bytes=sum(memory.nbytes for memory in list(mover.pinned.values())),
            evictions=cache.evictions,
            loaded_bytes=cache.loaded_bytes,
            cold_bytes=cold.bytes_computed if cold else 0,
            stalled_seconds=cache.stalled_seconds + (cold.stalled_seconds if cold else 0),
            placement=self._shard.placement.version,
            instruction_set=self._instruction_set,
            fetched_bytes=self._supply.fetched_bytes,
            fetch_cache_bytes=self._supply.disk_bytes,
        )

    def experts(self) -> ExpertStats:
        fast = "ram" if self.executor.kernels.device == "cpu" else "gpu"
        keys, resident, pinned = self._experts, set(self._cache), self.mover.pinned
        self.mover.bind_thread()
        rows = self.executor.totals()[1].tolist()
        loads = self._idle.usage.load.tolist()
        version, placed = self._shard.placement
        return ExpertStats(
            tiers=[fast if key in resident else "pinned" if key in pinned else "disk" for key in keys],
            rows=[rows[layer][expert] for layer, expert in keys],
            loads=[loads[layer][expert] for layer, expert in keys],
            placed=[key in placed for key in keys],
            placement=version,
        )


def _instruction_set(kernels: Kernels) -> str:
    if not kernels.device.startswith("cuda"):
        return str(getattr(kernels, "build", "interpreted"))  # only the CPU kernels have builds
    import torch

    return "sm_{}{}".format(*torch.cuda.get_device_capability(kernels.device))


def _cpu_kernels(device: str, threads: int | None) -> Kernels | None:
    """For a GPU's misses. By default each of the host's GPUs is taken to have a worker."""
    try:
        from expertd_kernels.cpu import CpuKernels
    except ImportError:  # A bare checkout has no build of them.
        return None
    gpus = len(usable_gpus()) if device.startswith("cuda") else 1
    return cast(Kernels, CpuKernels(threads or cores_for_each(gpus, usable_cores())))
