"""`--quantize`: the quantised expert cache, and the answers that come from it."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from expertd.models.native import NativeSource
from expertd.models.spec import read_spec
from expertd.models.tensor_map import find_tensors
from expertd.planner.plan import WorkerLimits
from expertd.router.engine.sequence import EngineRequest
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import slot_bytes
from expertd.weights.quantized_cache import open_quantized
from expertd.weights.tensor_index import SafetensorsIndex
from expertd_kernels import Format
from tests.support import models, quantised
from tests.support.engines import Parts, generate, implied_requirements
from tests.support.kernels import triton_kernels
from tests.support.servers import Command, Server
from tests.support.waiting import wait_for

PROMPTS = [models.random_tokens(n, 20 + 9 * n) for n in range(8)]


@pytest.mark.parametrize("family", models.FAMILIES)
def test_each_family_stays_near_transformers_in_int8(family, tmp_path):
    model = models.build(family)
    parts, tokens = Parts(models.save(model, tmp_path), quantize=Format.INT8), models.random_tokens(0, 40)
    expected = models.oracle_logits(model, tokens).numpy()
    errors = np.linalg.norm(parts.logits(tokens) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert 1e-4 < np.median(errors) < 0.05  # a token may choose another expert, and stray further
    assert implied_requirements(tmp_path, Format.INT8).experts.largest == slot_bytes(parts.layers)


@pytest.mark.parametrize("format", [Format.INT8, Format.INT4])
@pytest.mark.slow
def test_the_bits_hold_across_batches_workers_offload_failover_and_a_deleted_cache(tiny, tmp_path, format):
    def ask():
        answer = server.sdk.complete(PROMPTS, temperature=0, max_tokens=12, logprobs=0, ignore_eos=True)
        return [[score.logprob for score in choice.logprobs] for choice in answer.choices]

    parts = Parts(tiny, quantize=format)
    alone = (generate(parts.engine(), [EngineRequest(prompt, 12, logprobs=0)])[0] for prompt in PROMPTS)
    expected = [[output.score.logprob for output in outputs] for outputs in alone]
    budget = 2 * slot_bytes(parts.layers)
    options = f"--quantize={format}", f"--expert-memory={budget}", "--max-batch-tokens=50"
    with Server(tiny, *options, env={"XDG_CACHE_HOME": str(tmp_path)}) as server:
        server.ready()
        assert ask() == expected and server.output.count("quantising") == 1
        workers = server.sdk.cluster().workers
        assert [(one.capacity, one.budget_bytes, one.cold_bytes > 0) for one in workers] == [
            (2, budget, True)
        ] * 2
        shutil.rmtree(tmp_path / "expertd")
        psutil.Process(workers[0].pid).kill()
        assert ask() == expected
        wait_for(lambda: [one.state for one in server.sdk.cluster().workers] == ["ready"] * 2)
        assert ask() == expected and workers[1].pid in [one.pid for one in server.sdk.cluster().workers]


def test_the_cache_is_reused_mended_and_replaced(tiny, tmp_path, monkeypatch):
    def opened():
        source = Checkpoint(folder)
        tensors = find_tensors(read_spec(folder), SafetensorsIndex(source, None))
        copy, layers = open_quantized(source, tensors.experts, Format.INT4)
        (file,) = (tmp_path / "expertd").rglob("*.safetensors")
        return file, file.stat().st_mtime_ns, copy.read(layers[-1].experts[-1].down.values).tobytes()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = shutil.copytree(tiny, tmp_path / "model")
    first = opened()
    assert opened() == first
    os.truncate(first[0], first[0].stat().st_size - 1)
    assert opened()[2] == first[2]
    models.save(models.build("granitemoe", seed=1), folder)
    assert opened()[2] != first[2]


def test_a_full_disk_is_named_before_any_work(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1024))
    with pytest.raises(ExpertdError, match=r"KiB are needed, and 1.* are free; XDG_CACHE_HOME"):
        Parts(tiny, quantize=Format.INT8)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_budget_keeps_latent_attentions_unquantised_matrix_at_its_size(tmp_path):
    model = models.build("deepseek_v3")
    wide = Parts(models.save(model, tmp_path / "wide"), quantize=Format.INT8)
    narrow = Parts(models.save(model.bfloat16(), tmp_path / "narrow"), quantize=Format.INT8)
    spec = wide.spec
    kept = sum(one.self_attn.kv_b_proj.weight.numel() for one in model.model.layers)
    gates = sum(shape.experts for shape in spec.experts) * spec.hidden_size
    assert wide.requirements.dense - narrow.requirements.dense == 2 * (kept + gates)


@pytest.mark.parametrize("format", [Format.INT8, Format.INT4])
def test_a_triton_decoder_and_its_offloading_worker_agree_with_the_cpu(tiny, format):
    cpu = Parts(tiny, quantize=format)
    triton = Parts(tiny, triton_kernels(), limits=WorkerLimits(3 * slot_bytes(cpu.layers)), quantize=format)
    expected, actual = (parts.logits(PROMPTS[0][:6]) for parts in (cpu, triton))
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 0.02  # Triton multiplies integer weights in bfloat16
    assert triton.workers[0].stats().misses


def test_a_quantised_checkpoint_is_refused(tmp_path):
    with pytest.raises(ExpertdError, match="already in float8_e4m3fn; leave out --quantize"):
        NativeSource(quantised.save("qwen3_moe", tmp_path)[0], Format.INT4, has_weights=False)


@pytest.mark.slow
def test_what_cannot_be_quantised_is_named(tiny):
    with Command("serve", tiny, "--quantize=int8", "--backend=transformers", "--dry-run") as command:
        assert "--quantize is for language models of a native family" in command.failure()
