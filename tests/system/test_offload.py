"""Offload in real processes."""

import contextlib
import json
import math
import os
import shutil
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import expertd_client
from expertd.router.engine.sequence import EngineRequest
from tests.support import models
from tests.support.engines import Parts, generate
from tests.support.servers import Server
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

CAP = 1200 << 20
EXACTLY = {"max_tokens": 8, "seed": 1, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}


def test_a_budget_is_reported_everywhere_and_a_vanished_checkpoint_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with Server(folder, "--expert-memory=60KiB", "--failover-wait=1") as server:
        server.ready().sdk.complete(models.random_tokens(0, 50), **EXACTLY)
        assert "12 of 16 experts (312.8 KiB) are offloaded" in server.output
        workers = server.sdk.cluster().workers
        assert all(w.resident_experts == w.capacity == 2 and w.misses and w.cold_bytes for w in workers)

        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = {(s.name, s.labels.get("worker")): s.value for family in families for s in family.samples}
        assert samples["expertd_ready", None] == 1
        for worker in workers:
            for name in (
                "resident_bytes",
                "hits_total",
                "misses_total",
                "loaded_bytes_total",
                "stalled_seconds_total",
            ):
                assert samples[f"expertd_worker_{name}", worker.id] == getattr(
                    worker, name.removesuffix("_total")
                )

        wait_for(lambda: all(bool(e.load) == bool(e.rows) for e in server.sdk.experts()))
        experts = server.sdk.experts()
        assert [(e.layer, e.expert, e.workers) for e in experts] == [
            (n // 8, n % 8, [workers[n % 2].id]) for n in range(16)
        ]
        assert sorted(e.tier for e in experts) == ["disk"] * 12 + ["ram"] * 4
        assert sum(e.rows for e in experts) == 57 * 2 * 3

        (folder / "model.safetensors").unlink()
        with pytest.raises(expertd_client.Unavailable, match=r"model\.safetensors vanished"):
            server.sdk.complete(models.random_tokens(1, 50))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A Mixtral of 2.4 GiB, written without ever being held. Each tensor is a slice of one random block."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 768, "intermediate_size": 1024, "num_hidden_layers": 17, "num_local_experts": 32}
    with torch.device("meta"):
        model = models.build("mixtral", **sizes)
    model.config.dtype = "float16"
    model.config.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    header, size = {}, 0
    for name, tensor in model.state_dict().items():
        header[name] = {
            "dtype": "F16",
            "shape": list(tensor.shape),
            "data_offsets": [size, size := size + 2 * tensor.numel()],
        }
    rng, encoded = np.random.default_rng(0), json.dumps(header).encode()
    block = (rng.standard_normal(1 << 22, np.float32) * 0.05).astype(np.float16)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, entry in header.items():
            for _ in range(math.prod(entry["shape"][:-2])):
                values = block[rng.integers(1 << 20) :][: math.prod(entry["shape"][-2:])]
                file.write((values + 1 if "norm" in name else values).data)
        os.fsync(file.fileno())
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def capped():
    """A memory cgroup inside this process's own, so that its limits still hold."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("memory", ""):
            group = Path("/sys/fs/cgroup", controllers, path.lstrip("/"), f"expertd-test-{uuid.uuid4().hex}")
            with contextlib.suppress(OSError):
                group.mkdir()
                (group / "cgroup.procs").stat()  # a plain folder has none
                (group / ("memory.limit_in_bytes" if controllers else "memory.max")).write_text(str(CAP))
                break
            with contextlib.suppress(OSError):
                group.rmdir()
    else:
        pytest.skip("no right to make a memory cgroup here")
    yield group
    wait_for(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


def test_a_checkpoint_twice_the_size_of_its_container_is_served(capped, large):
    prompt, weights = models.random_tokens(0, 40), large / "model.safetensors"
    assert weights.stat().st_size >= 2 * CAP
    (expected,) = generate(
        Parts(large).engine(), [EngineRequest(prompt, 8, temperature=1.0, seed=1, logprobs=0)]
    )
    with weights.open() as file:  # or the cap would not count it
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with Server(large, prefix=["sh", "-c", f'echo $$ > {capped}/cgroup.procs && exec "$@"', "sh"]) as server:
        (choice,) = server.ready().sdk.complete(prompt, **EXACTLY).choices
        assert "are offloaded" in server.output and "lost" not in server.output
    assert choice.token_ids == [output.token for output in expected]
    assert [score.logprob for score in choice.logprobs] == [output.score.logprob for output in expected]
    peak = next(
        path for name in ("memory.max_usage_in_bytes", "memory.peak") if (path := capped / name).exists()
    )
    assert int(peak.read_text()) > 0.95 * CAP  # the file did count


def test_idle_workers_give_their_memory_back_and_answer_the_same(large):
    with Server(large, "--idle-offload=2") as server:
        prompt = models.random_tokens(0, 15)
        expected = server.ready().sdk.complete(prompt, **EXACTLY).choices
        workers = server.sdk.cluster().workers
        assert all(worker.resident_bytes > 200 << 20 for worker in workers)

        def given_back(worker, before):
            return before - psutil.Process(worker.pid).memory_info().rss >= 0.9 * worker.resident_bytes

        held = [psutil.Process(worker.pid).memory_info().rss for worker in workers]
        wait_for(lambda: all(map(given_back, workers, held)), 10)
        wait_for(lambda: {expert.tier for expert in server.sdk.experts()} == {"disk"})
        assert server.sdk.complete(prompt, **EXACTLY).choices == expected
