"""A GPU worker's offload, on a device that defers and reorders the work of its streams."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from expertd.planner.plan import WorkerLimits
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertLayer, ExpertRegions, expert_ids, slot_bytes
from expertd.weights.regions import StoredMatrix
from expertd.worker import benchmark, device_idle
from expertd.worker.offload import device_cache, device_mover, pinned, slabs
from expertd.worker.offload.device_mover import DeviceMover
from expertd.worker.offload.mover import LOADERS
from expertd.worker.offload.rates import MissRates
from expertd.worker.worker import Worker, _cpu_kernels
from expertd_kernels import Activation, Share
from expertd_kernels.interface import DeviceShare
from expertd_kernels.triton import TritonKernels, streams
from expertd_kernels.triton.experts import Table
from expertd_kernels.triton.streams import DeviceStreams
from tests.support.deferring import AddressKernels, AddressTable, DeferringDevice
from tests.support.kernels import cpu_kernels, floats

LAYERS, EXPERTS, WIDTH, BULK = 4, 6, 16, 36
EVERY = expert_ids([EXPERTS] * LAYERS)
SIZE = 3 * WIDTH * WIDTH * 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("experts"), np.random.default_rng(0)
    weights = {f"{key}{role}": torch.tensor(floats(rng, WIDTH, WIDTH) / 4) for key in EVERY for role in "gud"}
    save_file(weights, folder / "model.safetensors")
    checkpoint = Checkpoint(folder)

    def regions(key):
        return ExpertRegions(*(StoredMatrix(checkpoint.whole(f"{key}{role}")) for role in "gud"))

    layers = [
        ExpertLayer(Activation.SILU, tuple(regions((n, e)) for e in range(EXPERTS))) for n in range(LAYERS)
    ]
    assert slot_bytes(layers) == SIZE
    return checkpoint, layers, Worker(checkpoint, layers, cpu_kernels())


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    for module in (slabs, device_idle):
        monkeypatch.setattr(module, "SLAB_BYTES", 4 * SIZE)


class Rig:
    """Makes calls without waiting for them. `check` compares them all with a CPU worker's."""

    def __init__(self, model, device, kernels, slots, host_slots, cpu):
        checkpoint, layers, self._reference = model
        limits = WorkerLimits(slots * SIZE, (host_slots + LOADERS) * SIZE, idle_offload=10, threads=1)
        self.device, self.kernels, self.worker = device, kernels, Worker(checkpoint, layers, kernels, limits)
        self.mover, self.cache = self.worker.mover, self.worker._cache
        self.mover.rates = MissRates(copy=1.0, read=0.0, one_row=1.0, many_rows=8.0)
        self.mover.rates.observe = lambda *_: None
        self.mover.cold_rows = BULK - 1 if cpu else 0
        self._calls, self._rng, self._now = [], np.random.default_rng(1), time.monotonic()
        self.worker.load(EVERY)

    def call(self, layer, experts, *, on_device=False, dtype=torch.float32):
        x = floats(self._rng, len(experts), WIDTH).round(0)
        pairs = np.int32([range(len(experts)), experts])
        rows = self.kernels.upload(x).to(dtype)
        share = DeviceShare(rows, self.kernels.upload(pairs)) if on_device else Share(rows, pairs)
        self._calls.append((self.worker.executor.compute(layer, share), layer, Share(x, pairs)))

    def prefill(self, layers=range(LAYERS), **options):
        for layer in layers:
            self.call(layer, np.arange(BULK) % EXPERTS, **options)

    def decode(self, steps, **options):
        for layer in [*range(LAYERS)] * steps:
            self.call(layer, [-1, *self._rng.choice(EXPERTS, 3, replace=False)], **options)

    def housekeeping(self, seconds):
        self._now += seconds
        self.worker.housekeeping(self._now)

    def rest(self):
        """Lets it go idle."""
        self.device.default.synchronize()
        self.housekeeping(1)
        self.housekeeping(100)

    def check(self):
        for y, layer, share in self._calls:
            expected = self._reference.executor.compute(layer, share)
            np.testing.assert_allclose(self.kernels.download(y), expected, rtol=1e-5, atol=1e-5)


@pytest.fixture
def rig(model):
    @contextlib.contextmanager
    def rig(slots, host_slots, seed=0, *, cpu=False, triton=False):
        with DeferringDevice(seed) as device:
            kernels = TritonKernels("cpu") if triton else AddressKernels(device)
            made = Rig(model, device, kernels, slots, host_slots, cpu)
            try:
                yield made
            finally:
                made.mover._loaders.shutdown()
            made.check()
            assert not device.unbound_threads

    return rig


def everything(rig, seed, slots=12, host_slots=9, **options):
    """Prefetches, streams, evictions, moves and idle offload, from pinned memory and from the disk."""
    with rig(slots, host_slots, seed, **options) as one:
        one.decode(2)
        one.prefill()
        one.decode(1, on_device=seed % 2)
        one.prefill([0, 1])  # a step that fails leaves its prefetches
        one.worker.load(EVERY[::-1][:20])
        one.decode(1)
        one.rest()
        one.decode(1)


BUDGETS = [(12, 9), (12, 13), (1, 0), (3, 24), (18, 0), (24, 24), (24, 10)]


@pytest.mark.parametrize(("slots", "host_slots"), BUDGETS)
def test_offload_gives_the_same_results_under_deferred_streams(rig, slots, host_slots):
    everything(rig, slots + host_slots, slots, host_slots, cpu=host_slots % 2)


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "host_slots"), BUDGETS)
def test_and_in_many_orders(rig, slots, host_slots):
    for seed in range(8):
        everything(rig, seed, slots, host_slots, cpu=seed % 3 == 0)


def triton_steps(rig, seed):
    with rig(6, 10, seed, triton=True) as one:
        one.call(1, range(EXPERTS))
        one.worker.load([(0, 0), (0, 1)])
        one.call(0, [0])
        for placed in [(0, 1), (0, 2)], [(0, 0), (0, 2)]:  # which moves expert 0 to another slot
            one.worker.load(placed)
        one.call(0, [0, 2])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_triton_kernels_run_under_deferred_streams(rig, seed):
    triton_steps(rig, seed)


def without_argument(function, index):
    return lambda *values: function(*values[:index], None, *values[index + 1 :])


def early_flush(patch, table):
    flush = table.flush

    def flush_at_once(self):
        with streams.cuda_for("cpu").at_once():
            flush(self)

    patch.setattr(table, "flush", flush_at_once)


def release_without_waiting(patch):
    release = DeviceMover.release
    patch.setattr(
        DeviceMover,
        "release",
        lambda self, slots: (self._last_copy.update(dict.fromkeys(slots)), release(self, slots)),
    )


PLANTED = {
    "kernels do not wait for a copy": lambda patch: patch.setattr(
        DeviceStreams, "kernels_wait_for", lambda *_: None
    ),
    "a slot is filled while a kernel needs it": lambda patch: patch.setattr(
        DeviceStreams, "after_kernels", lambda _: None
    ),
    "a staging buffer is filled before its copy": lambda patch: patch.setattr(
        device_mover, "synchronize", lambda _: None
    ),
    "a pinned slot is filled before its copy": lambda patch: patch.setattr(
        pinned, "synchronize", lambda _: None
    ),
    "a slot is filled before its write-back": lambda patch: patch.setattr(
        DeviceMover, "_load_from_disk", without_argument(DeviceMover._load_from_disk, 5)
    ),
    "a slab is freed before its write-backs": release_without_waiting,
    "the table of addresses changes too early": lambda patch: early_flush(patch, AddressTable),
}


@pytest.mark.parametrize(
    "fault",
    [name if n == 0 else pytest.param(name, marks=pytest.mark.slow) for n, name in enumerate(PLANTED)],
)
def test_a_planted_fault_is_caught(rig, monkeypatch, fault):
    PLANTED[fault](monkeypatch)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        for seed, budget in itertools.product(range(12), [(12, 13), (12, 9), (24, 24)]):
            everything(rig, seed, *budget)


@pytest.mark.slow
def test_the_triton_table_changing_too_early_is_caught(rig, monkeypatch):
    early_flush(monkeypatch, Table)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        for seed in range(12):
            triton_steps(rig, seed)


@pytest.mark.parametrize("on_device", [True, False])
@pytest.mark.parametrize("host_slots", [24, 0], ids=["pinned", "disk"])
def test_the_host_waits_once_a_layer_at_most(rig, host_slots, on_device):
    with rig(9, host_slots, cpu=True) as one:
        waits = []
        for experts in [range(EXPERTS), np.arange(BULK) % EXPERTS]:
            for layer in range(LAYERS):
                before = one.device.waits
                one.call(layer, experts, on_device=on_device, dtype=torch.bfloat16)
                waits.append(one.device.waits - before)
        assert waits == [1] * LAYERS + [int(on_device)] * LAYERS  # The CPU takes no part in a large call.
        assert one.worker.stats().cold_bytes > 0 and one.worker.stats().evictions > 0


def test_the_device_has_all_its_work_before_the_cpu_starts_on_its_share(rig, monkeypatch):
    with rig(4, 24, cpu=True) as one:
        order, experts, cold = [], one.kernels.experts, one.mover.cold.compute
        monkeypatch.setattr(
            one.kernels, "experts", lambda *a: (order.append(set(a[0].pairs[1])), experts(*a))[1]
        )
        monkeypatch.setattr(one.mover.cold, "compute", lambda *a: (order.append(a[1]), cold(*a))[1])
        one.mover.cold_rows = 100
        one.call(2, [0, 1, 2, *[3, 4] * 20])
        assert order == [{0}, {3}, {4}, [1, 2]]


def test_the_cpu_leaves_an_expert_alone_until_its_write_back_has_landed(rig):
    with rig(24, 24) as one:
        for stream in one.device.streams:
            stream.eagerness = 0
        one.mover.write_back((1, 1), one.cache[1, 1])
        assert (1, 1) in one.mover.pinned and not one.mover.cpu_can_read((1, 1))
        one.device.empty_cache()
        assert one.mover.cpu_can_read((1, 1))


def test_a_prefill_copies_the_next_layer_beside_this_ones_kernels(rig, monkeypatch):
    with rig(18, 24) as one:
        launched, copies, load, experts = [], {}, one.mover.load, one.kernels.experts
        monkeypatch.setattr(one.kernels, "experts", lambda *a: (launched.append(a[1]), experts(*a))[1])

        def spy(key, slot):
            copies[key] = {one.mover.tables.index(table) for table in launched}
            return load(key, slot)

        monkeypatch.setattr(one.mover, "load", spy)
        one.prefill(on_device=True)
        assert {layer for layer, _ in copies} == {0, 1, 2, 3}
        assert all(layer - 1 not in before for (layer, _), before in copies.items())
        assert one.worker.stats().loaded_bytes == (18 + len(copies)) * SIZE


def test_a_sparse_or_repeated_call_prefetches_nothing(rig):
    with rig(18, 24) as one:
        one.call(1, np.arange(BULK) % 3 + 3)
        assert not one.cache._prefetches
        one.prefill([1])
        assert not one.cache._prefetches
        one.prefill([2])
        assert one.cache._prefetches


def test_prefills_keep_decodes_hot_experts_and_give_the_borrowed_slots_back(rig, monkeypatch):
    monkeypatch.setattr(device_cache, "WINDOW", 1)
    with rig(12, 24) as one:

        def decode(experts):
            misses = one.cache.misses
            for layer in range(LAYERS):
                one.call(layer, experts)
            return one.cache.misses - misses

        assert [decode([4, 5]) for _ in range(3)][1:] == [0, 0]
        for _ in range(3):
            one.prefill()
        assert len(one.cache._streamed[0]) == 4 and decode([4, 5]) == 0
        decode([3, 2])
        assert len(one.cache._streamed[0]) == 1


def test_a_first_resident_is_pinned_when_it_is_evicted(rig):
    with rig(12, 13) as one:
        first = set(one.cache)
        assert len(first - one.mover.pinned.keys()) == 11
        for layer in [*range(LAYERS)] * 3:
            one.call(layer, [4, 5])
        assert len(first - one.cache.keys()) >= 8 and "disk" not in one.worker.experts().tiers
        one.worker.load(EVERY[::-1])
        assert "disk" not in one.worker.experts().tiers
        one.prefill()


@pytest.mark.parametrize("entry", ["holding", "share", "device share"])
def test_idle_experts_go_to_host_memory_and_all_return_with_work(rig, monkeypatch, entry):
    with rig(24, 24) as one:
        staging = dict(one.device.registered)
        assert len(staging) == 1 and not one.mover.pinned
        one.rest()
        assert set(one.worker.experts().tiers) == {"pinned"} and not one.mover._slabs
        monkeypatch.setattr(device_mover, "read_into", None)
        waits = one.device.waits
        if entry == "holding":
            with one.worker.executor.holding(np.ones(len(EVERY), bool)) as tables:
                assert tables
        else:
            one.call(0, [1], on_device=entry == "device share")
        one.decode(1, on_device=True)
        assert len(one.cache) == 24 and one.cache.misses == 0 and one.device.waits == waits
        one.worker.housekeeping(time.monotonic())
        assert len(one.cache) == 24 and one.device.registered == staging


def test_idle_experts_without_room_on_the_host_return_from_the_checkpoint(rig):
    with rig(24, 10) as one:
        one.rest()
        one.housekeeping(1)
        assert not one.cache and one.worker.experts().tiers.count("pinned") == 10
        one.call(0, [0])
        one.housekeeping(1)
        assert len(one.cache) == 24
        one.prefill(on_device=True)


def test_idle_experts_are_not_pinned_when_the_host_is_short_of_memory(rig, monkeypatch):
    monkeypatch.setattr(device_idle, "free_memory", lambda: 1 << 20)
    with rig(24, 24) as one:
        one.rest()
        assert set(one.worker.experts().tiers) == {"disk"}


def test_an_expert_that_is_never_chosen_stays_while_others_work(rig):
    with rig(24, 24) as one:
        for _ in range(3):
            one.call(0, [1], on_device=True)
            one.check()
            one.housekeeping(8)
        assert len(one.cache) == 24


@pytest.mark.parametrize(("threads", "expected"), [(None, 4), (3, 3)])
def test_a_worker_that_is_started_by_hand_leaves_cores_for_the_other_gpus(monkeypatch, threads, expected):
    monkeypatch.setattr("expertd.worker.worker.usable_gpus", lambda: range(4))
    monkeypatch.setattr("expertd.worker.worker.usable_cores", lambda: 16)
    monkeypatch.setattr("expertd_kernels.cpu.CpuKernels", lambda threads: threads)
    assert _cpu_kernels("cuda:1", threads) == expected


def test_pinned_memory_is_unregistered_after_its_last_copy():
    with DeferringDevice(0) as device:
        seam = DeviceStreams("cpu")
        stream, memory, target = seam.copy_stream(), seam.pinned_memory(64)[:8], seam.device_memory(8)
        device.streams[-1].eagerness = 0
        memory[:] = 7
        done = stream.copy(target, memory, seam.after_kernels())
        assert device.registered and not done.query()
        del memory
        assert not device.registered and done.query() and target.numpy().tolist() == [7] * 8


def test_memory_that_cannot_be_pinned_is_used_as_it_is(rig, monkeypatch, caplog):
    monkeypatch.setattr(DeferringDevice, "cudaHostRegister", lambda *_: 2)
    with rig(6, 24) as one:
        one.decode(1)
    assert "cannot pin host memory (CUDA error 2)" in caplog.text


@pytest.mark.parametrize(
    "entry", ["load", "stats", "experts", "housekeeping", "measure", "compute", "holding"]
)
def test_each_thread_sets_its_device_first(rig, monkeypatch, entry):
    monkeypatch.setattr(benchmark, "_SECONDS", 0)
    with rig(24, 0) as one, ThreadPoolExecutor(1) as thread:
        worker = one.worker
        one.call(0, [1], on_device=True)  # so that statistics come from the device
        worker.load(EVERY[:6])
        share = Share(torch.zeros(1, WIDTH), np.int32([[0], [1]]))

        def hold():
            with worker.executor.holding(np.ones(len(EVERY), bool)):
                one.device.require_bound_thread()

        work = {
            "load": lambda: worker.load(EVERY),
            "housekeeping": lambda: worker.housekeeping(time.monotonic()),
            "compute": lambda: worker.executor.compute(1, share),
            "holding": hold,
        }
        thread.submit(work.get(entry) or getattr(worker, entry)).result()
        assert not one.device.unbound_threads
        thread.shutdown()
        (stray := threading.Thread(target=one.mover.tables[0].tally, name="stray")).start()
        stray.join()
        assert one.device.unbound_threads.pop() == "stray"
