"""Times this host's CPU kernels on matrices like a model's, and its disk on the model's checkpoint."""

import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from expertd.hardware.devices import Device
from expertd.hardware.host import free_memory
from expertd.planner.cost_model import KernelRates
from expertd.planner.workload import ModelWorkload, bytes_of, flops_of
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertLayer, aligned, experts_in_wave, slot_bytes
from expertd.weights.regions import Region, StoredMatrix
from expertd.worker.offload.direct import reopen_direct
from expertd.worker.offload.slot_layout import read_into
from expertd_kernels import Host, Kernels, Share
from expertd_kernels.memory import reserve
from expertd_kernels.native import repacked, repacked_expert

_KERNEL_SECONDS, _DISK_SECONDS = 0.25, 0.5  # for each rate
_SAMPLE_BYTES = 256 << 20  # of weights, so that the processor's cache does not flatter
_FILLER = 0x3A  # Bytes of this value make no format's numbers denormal, which would slow the kernels.


def measure_kernels(
    work: ModelWorkload,
    projections: Sequence[StoredMatrix],
    layers: Sequence[ExpertLayer],
    threads: int | None,
) -> tuple[KernelRates, KernelRates]:
    """The rates of the projections, and those of the experts."""

    def measure() -> tuple[KernelRates, KernelRates]:
        kernels = Device("cpu", "cpu", threads).load_kernels()
        return _dense_rates(kernels, work, projections), _expert_rates(kernels, work, layers)

    with ThreadPoolExecutor(1) as thread:  # The kernels pin their caller to a core.
        return thread.submit(measure).result()


def measure_disk(checkpoint: Checkpoint, layers: Sequence[ExpertLayer], top_k: int) -> float | None:
    """The bytes a second at which a worker reads a token's experts. None if direct I/O is refused."""
    if not (direct := reopen_direct(checkpoint)):
        return None
    size, bytes_read = slot_bytes(layers), list[int]()
    slots = [reserve(size, huge_pages=True) for _ in range(min(top_k, experts_in_wave(size)))]

    def read_wave() -> None:
        experts = random.choices(random.choice(layers).experts, k=len(slots))
        list(threads.map(partial(read_into, checkpoint=direct), slots, experts))
        bytes_read.append(sum(one.nbytes for one in experts))

    with ThreadPoolExecutor(len(slots)) as threads:
        seconds = _time_calls([read_wave], _DISK_SECONDS)
    return statistics.fmean(bytes_read) / statistics.fmean(seconds)


def _dense_rates(kernels: Kernels, work: ModelWorkload, projections: Sequence[StoredMatrix]) -> KernelRates:
    """Times the shape and format that have the most bytes."""
    sizes = Counter[object]()
    for one in projections:
        sizes[one.shape, one.encoding] += bytes_of([one])
    typical = max(projections, key=lambda one: sizes[one.shape, one.encoding])
    size = bytes_of([typical])
    count = _sample_count(size, work.projection_bytes // size)
    take = _filled_memory(typical.regions, count)
    matrices = [kernels.matrix(repacked(kernels, typical.bind(take, take))) for _ in range(count)]

    def seconds(rows: int) -> float:
        x = kernels.zeros(rows, typical.shape[1])
        calls = [partial(kernels.linear, x, matrix) for matrix in matrices]
        return statistics.median(_time_calls(calls, _KERNEL_SECONDS))

    rows = work.step_tokens
    return KernelRates(size / seconds(1), rows * flops_of([typical]) / seconds(rows))


def _expert_rates(kernels: Kernels, work: ModelWorkload, layers: Sequence[ExpertLayer]) -> KernelRates:
    """Times the layer whose experts are nearest to the mean size."""
    layer = min(layers, key=lambda one: abs(one.experts[0].nbytes - work.expert_bytes))
    typical = layer.experts[0]
    count = _sample_count(typical.nbytes, work.experts)
    take = _filled_memory(typical.regions, count)
    table = kernels.expert_table(replace(layer.shape, experts=count), layer.encodings)
    for index in range(count):
        table.put(index, repacked_expert(kernels, typical.bind(take, take)))
    called = min(work.top_k, count)

    def seconds(rows: int) -> float:
        x = kernels.zeros(rows, layer.shape.hidden_size)
        out = np.zeros((called * rows, layer.shape.output_size), np.float32)
        groups = np.arange(count - count % called).reshape(-1, called)
        pairs = (np.array([np.tile(np.arange(rows), called), ids.repeat(rows)], np.int32) for ids in groups)
        calls = [partial(kernels.experts, Share(x, one), table, out) for one in pairs]
        return statistics.median(_time_calls(calls, _KERNEL_SECONDS)) / called

    rows = work.rows_per_expert
    return KernelRates(typical.nbytes / seconds(1), rows * flops_of(typical) / seconds(rows))


def _sample_count(size: int, in_model: int) -> int:
    return max(min(min(_SAMPLE_BYTES, free_memory() // 4) // size, in_model), 1)


def _filled_memory(regions: Iterable[Region], copies: int) -> Callable[[Region], Host]:
    """Gives a function that takes the next tensor from memory with room for that many copies of these."""
    memory = reserve(copies * sum(aligned(region.nbytes) for region in regions), huge_pages=True)
    memory.fill(_FILLER)

    def take(region: Region) -> Host:
        nonlocal memory
        tensor, memory = region.view(memory), memory[aligned(region.nbytes) :]
        return tensor

    return take


def _time_calls(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Makes the calls in turn for about that long, after one that warms up, and gives the time of each."""
    turns = itertools.cycle(calls)
    next(turns)()
    marks = [time.perf_counter()]
    while len(marks) == 1 or marks[-1] < marks[0] + seconds:
        next(turns)()
        marks.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(marks)]
