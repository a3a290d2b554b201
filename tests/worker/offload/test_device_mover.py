"""A GPU worker's cache. Interpreted, or on the GPU that `make gpu-check` names."""

import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from expertd.planner.plan import WorkerLimits
from expertd.planner.slots import ExpertSizes
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertLayer, ExpertRegions, slot_bytes
from expertd.weights.regions import Region, StoredMatrix
from expertd.worker.offload import device_mover, slabs
from expertd.worker.offload.rates import MissRates
from expertd.worker.worker import Worker
from expertd_kernels import Activation, Format, Owners, Share
from tests.support.engines import Parts
from tests.support.kernels import REFERENCE, floats, triton_kernels

X = floats(np.random.default_rng(0), 40, 60)
PAIRS = np.int32([range(40), [-1, *range(8), *[2, 5, 7] * 10, 7]])  # three busy experts and five with one row


@pytest.fixture(scope="module")
def parts(tiny):
    return Parts(tiny, triton_kernels())


def worker_with(parts, slots, pinned=0, idle_offload=0):
    size = slot_bytes(parts.layers)
    worker = Worker(
        parts.checkpoint, parts.layers, parts.kernels, WorkerLimits(slots * size, pinned * size, idle_offload)
    )
    worker.load([(layer, expert) for layer in range(2) for expert in range(8)])
    return worker


def run(worker):
    return worker.executor.kernels.download(
        worker.executor.compute(0, Share(worker.executor.kernels.upload(X), PAIRS))
    )


@pytest.mark.parametrize(("slots", "pinned"), [(1, 0), (2, 8)])
def test_eight_experts_go_through_a_small_cache_in_waves(parts, slots, pinned):
    worker = worker_with(parts, slots, pinned)
    worker.mover.cold_rows = 0
    np.testing.assert_allclose(run(worker), run(parts.workers[0]), rtol=0, atol=1e-5)
    stats, tiers = worker.stats(), worker.experts().tiers
    assert (stats.resident_experts, stats.hits, stats.misses, stats.cold_bytes) == (slots, 1, 7, 0)
    assert stats.pinned_bytes == max(pinned - 2, 0) * slot_bytes(parts.layers)  # two slots are for staging
    assert ("pinned" in tiers, "disk" in tiers) == (pinned > 0, True)


def test_cold_experts_with_few_rows_run_on_the_cpu_and_those_with_many_are_copied(parts):
    worker, size = worker_with(parts, 1, pinned=8), parts.layers[0].experts[0].nbytes
    worker.mover.enable_cold(REFERENCE)  # which a bare checkout has too
    list(worker.mover.pin([(0, 1), (0, 2), (0, 3)]))
    worker.mover.rates = MissRates(copy=1.0, read=0.0, one_row=0.7, many_rows=20.0)
    np.testing.assert_allclose(run(worker), run(parts.workers[0]), rtol=0, atol=1e-5)
    assert (worker.stats().cold_bytes, worker.stats().loaded_bytes) == (4 * size, (1 + 3) * size)


def test_idle_slabs_go_to_the_host_and_back_though_only_the_device_saw_the_calls(parts, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 4 * slot_bytes(parts.layers))
    worker, kernels, now = worker_with(parts, 16, 18, idle_offload=10), parts.kernels, time.monotonic()
    (share,), _ = kernels.split(
        kernels.upload(X[:1]), kernels.upload(np.int32([[1, 2]])), Owners(np.zeros(8, np.int32)), 1
    )
    expected = worker.executor.compute(0, share).tolist()
    worker.housekeeping(now + 5)
    worker.housekeeping(now + 11)
    assert (worker.stats().resident_experts, len(worker.mover._slabs)) == (16, 4)
    worker.housekeeping(now + 16)
    assert not worker.mover._slabs and set(worker.experts().tiers) == {"pinned"}
    assert worker.executor.compute(0, share).tolist() == expected
    assert (worker.stats().hits, worker.stats().misses, worker.stats().rows) == (4, 0, 4)
    worker.housekeeping(now + 17)
    assert (worker.stats().resident_experts, worker.stats().pinned_bytes) == (16, 0)


def test_200_pinned_experts_of_2_1_mib_take_what_their_budget_says(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    save_file({"all": torch.ones(1 << 20)}, tmp_path / "model.safetensors")
    up, down = (Region(0, 1024, shape, Format.FLOAT16) for shape in [(700, 524), (524, 700)])
    layers, kernels = (
        [ExpertLayer(Activation.SILU, (ExpertRegions(*map(StoredMatrix, (up, up, down))),) * 200)],
        triton_kernels(),
    )
    budget, slots = 202 * slot_bytes(layers), ExpertSizes.of(layers).slots(slot_bytes(layers))
    device_mover.DeviceMover(Checkpoint(tmp_path), layers, kernels, slots, 0)  # compiles the kernels
    before = resident()
    mover = device_mover.DeviceMover(Checkpoint(tmp_path), layers, kernels, slots, budget)
    list(mover.pin([(0, expert) for expert in range(200)]))
    assert len(mover.pinned) == 200
    assert 0.9 * budget < resident() - before < 1.1 * budget
