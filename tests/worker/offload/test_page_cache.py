"""A CPU worker whose page cache has no room for all its offloaded experts."""

import errno
import os
import shutil
import subprocess

import numpy as np
import pytest

from expertd.planner.plan import WorkerLimits
from expertd.router.engine.sequence import EngineRequest
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import slot_bytes
from expertd.worker import shard
from expertd.worker.offload import direct, staging
from expertd_kernels import Share
from tests.support import models, quantised
from tests.support.engines import Parts, bits, generate

REQUESTS = [EngineRequest(models.random_tokens(n, 5 + 40 * n), 12, logprobs=1) for n in range(2)]


@pytest.fixture
def short(monkeypatch):
    """Loads a model with room for so many experts in slots, and in the page cache."""

    def load(folder, slots, cached):
        if not direct.reopen_direct(Checkpoint(folder)):
            pytest.skip("this file system has no direct reads")
        size = slot_bytes(Parts(folder).layers)
        monkeypatch.setattr(shard, "free_memory", lambda: cached * size / shard._PAGE_CACHE_SHARE)
        monkeypatch.setattr(staging, "WAVE_BYTES", 4 * size)
        parts = Parts(folder, limits=WorkerLimits(slots * size))
        parts.workers[0].housekeeping(0)
        return parts

    return load


def one_expert(parts, expert):
    x = np.ones((1, parts.layers[0].shape.hidden_size), np.float32)
    return parts.workers[0].executor.compute(0, Share(x, np.int32([[0], [expert]])))


def cached_bytes(path):
    return int(subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output=RES", path]))


@pytest.mark.parametrize(("slots", "cached"), [(1, 0), (3, 4)])
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"], ids=["in place", "interleaved MXFP4"])
def test_it_changes_no_bit(short, tiny, tmp_path, family, slots, cached):
    folder = tiny if family == "granitemoe" else quantised.save(family, tmp_path)[0]
    expected = list(map(bits, generate(Parts(folder).engine(), REQUESTS)))
    parts = short(folder, slots, cached)
    assert list(map(bits, generate(parts.engine(), REQUESTS))) == expected
    (worker,) = parts.workers
    assert worker.mover.page_cache.bypass and len(worker.mover.page_cache._held) == cached
    assert worker.stats().cold_bytes and len(worker.mover.cold._free) == 4


def test_the_page_cache_goes_to_the_hottest_that_are_not_resident(short, tiny):
    parts = short(tiny, 1, 2)
    for expert in [4, 5, *[1, 1, 1, 2, 3, 2, 3, 1, 6, 1, 2, 3] * 20]:
        one_expert(parts, expert)
    assert (list(parts.workers[0]._cache), parts.workers[0].mover.page_cache._held) == (
        [(0, 1)],
        {(0, 2), (0, 3)},
    )


def test_inherited_experts_count_against_the_page_cache(short, tiny):
    parts = short(tiny, 2, 1.5)
    (worker,) = parts.workers
    worker.load([(0, 0), (0, 1)])
    for expert, is_short in [(0, False), (2, False), (3, True)]:
        one_expert(parts, expert)
        worker.housekeeping(0)
        assert bool(worker.mover.page_cache.bypass) is is_short


@pytest.mark.skipif(not shutil.which("fincore"), reason="it needs fincore (util-linux)")
def test_neither_resident_nor_streamed_experts_enter_the_page_cache(short, tiny, tmp_path):
    parts = short(shutil.copytree(tiny, tmp_path / "model"), 6, 0)
    (worker,), (file,) = parts.workers, parts.checkpoint.shards
    worker.load([])
    os.fsync(file.fd)
    os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(file.path):
        pytest.skip("this file system lives in the page cache")
    worker.load([(layer, expert) for layer in range(2) for expert in range(8)])
    generate(parts.engine(), REQUESTS)
    assert worker.stats().resident_experts == 6 and worker.stats().cold_bytes
    assert cached_bytes(file.path) == 0


def test_a_file_that_changes_is_named_and_frees_the_staging_memory(short, tiny, tmp_path):
    parts = short(shutil.copytree(tiny, tmp_path / "model"), 1, 0)
    os.truncate(parts.checkpoint.shards[0].path, 5000)
    every_expert = Share(np.ones((40, 60), np.float32), np.int32([range(40), np.arange(40) % 8]))
    for _ in range(6):
        with pytest.raises(ExpertdError, match=r"model\.safetensors changed while it was being served"):
            parts.workers[0].executor.compute(0, every_expert)


def test_a_direct_read_gives_any_range_of_bytes(short, tiny, monkeypatch):
    short(tiny, 1, 0)
    (file,) = direct.reopen_direct(Checkpoint(tiny)).shards
    whole = np.fromfile(file.path, np.uint8)
    monkeypatch.setattr(direct._own, "buffer", direct._buffer()[:8192])
    for start, count in [(0, 1), (4095, 2), (4096, 8192), (7, 50_001), (len(whole) - 9001, 9001)]:
        file.read(start, into := np.zeros(count, np.uint8))
        assert np.array_equal(into, whole[start : start + count])
    with pytest.raises(ExpertdError, match="truncated"):
        file.read(len(whole) - 1, np.zeros(2, np.uint8))


def test_without_direct_reads_all_go_through_the_page_cache(tiny, monkeypatch):
    def refuse(shard):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(direct, "_DirectShard", refuse)
    monkeypatch.setattr(shard, "free_memory", lambda: 0)
    unlimited = Parts(tiny)
    parts = Parts(tiny, limits=WorkerLimits(slot_bytes(unlimited.layers)))
    assert parts.workers[0].mover.page_cache.room == 0
    assert np.array_equal(one_expert(parts, 5), one_expert(unlimited, 5))
