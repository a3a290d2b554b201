"""A real CPU worker under a budget."""

import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from expertd.planner.plan import WorkerLimits
from expertd.router.engine.sequence import EngineRequest
from expertd.runtime.errors import ExpertdError
from expertd.weights.experts import slot_bytes
from expertd.worker.offload import mover
from expertd_kernels import Share
from tests.support import models
from tests.support.engines import Parts, bits, generate
from tests.support.kernels import floats

REQUESTS = [
    EngineRequest(models.random_tokens(n, 5 + 20 * n), 30, temperature=1.0, seed=n, logprobs=1)
    for n in range(4)
]
EVERY_EXPERT = Share(floats(np.random.default_rng(0), 40, 60), np.int32([range(40), np.arange(40) % 9 - 1]))


@pytest.fixture(scope="module")
def unlimited(tiny):
    return Parts(tiny)


def limited(folder, unlimited, slots, **limits):
    return Parts(folder, limits=WorkerLimits(slots * slot_bytes(unlimited.layers), **limits))


@pytest.mark.parametrize("slots", [1, 2, 7])
def test_a_budget_changes_no_bit(tiny, unlimited, monkeypatch, slots):
    monkeypatch.setattr("expertd.weights.experts.WAVE_BYTES", 3 * slot_bytes(unlimited.layers))
    read = mover.read_into
    monkeypatch.setattr(
        mover, "read_into", lambda *arguments: (time.sleep(0.001), read(*arguments))
    )  # a slow copy
    parts = limited(tiny, unlimited, slots)
    assert list(map(bits, generate(parts.engine(), REQUESTS))) == list(
        map(bits, generate(unlimited.engine(), REQUESTS))
    )
    stats = parts.workers[0].stats()
    assert stats.resident_experts == stats.capacity == slots and stats.resident_bytes <= stats.budget_bytes
    assert min(stats.hits, stats.misses, stats.evictions, stats.cold_bytes, stats.stalled_seconds) > 0
    assert stats.loaded_bytes == (stats.evictions + slots) * parts.layers[0].experts[0].nbytes


def test_calls_that_skip_the_policy_are_counted_alike_and_end_at_a_miss(tiny, unlimited, monkeypatch):
    (worker,) = limited(tiny, unlimited, 2).workers
    worker.load([(0, 1), (0, 2)])
    policy, heard = worker._cache._policy, []
    observe = policy.observe
    monkeypatch.setattr(policy, "observe", lambda *call: (heard.append(call), observe(*call)))
    resident, missing = (Share(EVERY_EXPERT.x, np.int32([[0, 1, 2], [1, e, 1]])) for e in (2, 3))
    for share in [resident] * 50 + [missing] + [resident] * 50 + [missing]:
        assert (worker.executor.compute(0, share) == unlimited.workers[0].executor.compute(0, share)).all()
    stats, experts = worker.stats(), worker.experts()
    assert experts.rows[:4] == [0, 204, 100, 2] and stats.hits + stats.misses == 204
    assert experts.tiers[:4] == ["disk", "ram", "ram", "disk"] and len(heard) == 52


def test_eviction_during_compute_changes_no_bit(tiny, unlimited):
    (worker,), over = limited(tiny, unlimited, 5, idle_offload=1).workers, threading.Event()

    def evict():
        while not over.wait(0.0005):
            worker.load([(1, 0), (0, 3)])
            worker.housekeeping(time.monotonic() + 10)

    thread, expected = threading.Thread(target=evict), unlimited.workers[0].executor.compute(0, EVERY_EXPERT)
    thread.start()
    try:
        while worker.stats().evictions < 300:
            out = np.ones_like(expected)
            worker.executor.compute(0, EVERY_EXPERT, out)
            assert (out == expected).all()
            worker.housekeeping(0)  # which loads what the call went without
    finally:
        over.set()
        thread.join()


def test_only_idle_experts_leave_and_they_come_back(tiny, unlimited):
    (worker,), now = limited(tiny, unlimited, 16, idle_offload=10).workers, time.monotonic()
    expected = worker.executor.compute(1, EVERY_EXPERT)
    resident = []
    for later in (5, 11, 14, 16):
        worker.housekeeping(now + later)
        resident.append(worker.experts().tiers.count("ram"))
    assert resident == [16, 8, 8, 0]
    assert [load > 0 for load in worker.experts().loads] == [False] * 8 + [True] * 8
    assert (worker.executor.compute(1, EVERY_EXPERT) == expected).all()
    assert worker.experts().tiers == ["disk"] * 8 + ["ram"] * 8


def test_a_worker_that_was_wholly_idle_loads_all_again_after_one_call(tiny, unlimited):
    (worker,) = limited(tiny, unlimited, 16, idle_offload=10).workers
    worker.housekeeping(time.monotonic() + 11)
    worker.housekeeping(time.monotonic())
    assert worker.stats().resident_experts == 0
    worker.executor.compute(0, Share(EVERY_EXPERT.x, np.int32([[0], [2]])))
    assert worker._idle.work_came.is_set()
    worker.housekeeping(time.monotonic())
    assert (worker.stats().resident_experts, worker.stats().misses) == (16, 1)


def test_zero_turns_idle_offload_off(unlimited):
    for later in (1e6, 2e6):
        unlimited.workers[0].housekeeping(time.monotonic() + later)
    assert unlimited.workers[0].stats().resident_experts == 16


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(100_000)
        file.write(b"\x7f" * 1000)


DAMAGE = {
    "deleted": (Path.unlink, "vanished"),
    "overwritten": (overwrite, "changed"),
    "truncated": (lambda path: os.truncate(path, 5000), "changed"),
    "replaced": (lambda path: Path(shutil.copy(path, f"{path}.new")).replace(path), "changed"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("slots", [1, 16], ids=["computed cold", "loaded"])
def test_a_checkpoint_that_changes_gives_an_error(tiny, unlimited, tmp_path, damage, message, slots):
    (worker,) = limited(shutil.copytree(tiny, tmp_path / "model"), unlimited, slots).workers
    worker.executor.compute(0, EVERY_EXPERT)
    worker.load([(1, 0)])
    damage(tmp_path / "model/model.safetensors")
    with pytest.raises(ExpertdError, match=f"model.safetensors {message} while it was being served"):
        worker.executor.compute(0, EVERY_EXPERT)


@pytest.mark.parametrize("damage", ["overwritten", "truncated"])
def test_a_change_just_before_a_kernel_reads_is_caught(tiny, unlimited, tmp_path, monkeypatch, damage):
    parts = limited(shutil.copytree(tiny, tmp_path / "model"), unlimited, 1)
    run = parts.kernels.experts
    monkeypatch.setattr(
        parts.kernels,
        "experts",
        lambda *a: (DAMAGE[damage][0](tmp_path / "model/model.safetensors"), run(*a))[1],
    )
    with pytest.raises(ExpertdError, match="changed"):
        parts.workers[0].executor.compute(1, EVERY_EXPERT)


def test_what_a_late_call_loads_after_a_move_is_dropped_again(tiny):
    parts = Parts(tiny)
    (worker,) = parts.workers
    worker.load([(0, 1)])
    worker.executor.compute(0, Share(np.zeros((1, 60), np.float32), np.int32([[0], [2]])))
    worker.housekeeping(0)
    assert worker.stats().resident_experts == 2
    worker.housekeeping(time.monotonic() + 2)
    assert worker.stats().resident_experts == 1


def test_a_failure_in_housekeeping_holds_no_lock_and_is_tried_again(tiny, monkeypatch, caplog):
    def evict(keys):
        rounds.append(keys)
        worker._shard._evict_strays_at = 0
        raise OSError("the device is busy") if len(rounds) < 3 else KeyboardInterrupt

    worker, rounds = Parts(tiny).workers[0], []
    worker._shard._evict_strays_at = 0
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("expertd.worker.worker._HOUSEKEEPING_SECONDS", 0)
        patch.setattr(worker._cache, "offload", evict)
        patch.setattr(worker._idle, "run", lambda now: pytest.fail("a lock is still held"))
        worker._keep_house()
    assert caplog.text.count("housekeeping failed") == 1
    worker.load([(0, 0)])
    assert worker.stats().resident_experts == 1
