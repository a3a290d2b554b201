"""Runs the engine on fake tensors of the device `meta`, which stands for a GPU. Nothing is computed."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from expertd.models.state import PoolSizes
from expertd.router.dispatch.failover import Failover
from expertd.router.engine import buffers
from expertd.router.engine.runner import ModelRunner
from expertd.router.engine.sequence import Chunk, EngineRequest, Sequence
from expertd.router.engine.step import StepLimits
from expertd.router.engine.warmup import run_steps
from expertd_kernels.triton import TritonKernels, device
from expertd_kernels.triton.matrix import DeviceMatrix
from tests.support import models
from tests.support.engines import Parts


def require_device(what, values):
    strays = [
        v for v in tree_leaves(values) if isinstance(v, np.ndarray) or (torch.is_tensor(v) and not v.is_meta)
    ]
    assert not strays, f"{what} was given a tensor on the host"


class OneDevice(TorchDispatchMode):
    """Stricter than fake tensors alone, which let an index stay on the host."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        tensors = [
            value for value in tree_leaves([arguments, keywords]) if torch.is_tensor(value) and value.ndim
        ]
        if operation.namespace == "aten" and any(tensor.is_meta for tensor in tensors):
            require_device(operation, tensors)
        return operation(*arguments, **keywords or {})


@pytest.fixture
def waits(monkeypatch):
    """The shapes that each wait for the device fetched. Any other read of a fake tensor raises."""
    seen = []

    def to_host(tensors):
        require_device("to_host", tensors)
        seen.append([tuple(tensor.shape) for tensor in tensors])
        return [np.arange(t.numel(), dtype=str(t.dtype)[6:]).reshape(t.shape) % 8 for t in tensors]

    monkeypatch.setattr(device, "to_host", to_host)
    monkeypatch.setattr(
        device, "launch", lambda kernel, grid, *values, **_: require_device(kernel.fn.__name__, values)
    )
    monkeypatch.setattr(
        DeviceMatrix, "addresses", lambda parts: require_device("a table", parts) or [16] * len(parts)
    )
    return seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save(
        models.build("granitemoe", attention_bias=True).bfloat16(), tmp_path_factory.mktemp("bf16")
    )


def run_step(folder, workers, waits, on_host=()):
    """A prefill that scores its prompt, beside a sampled decode. Gives the waits of the layers."""
    parts = Parts(folder, TritonKernels("meta"), workers)
    table = parts.membership.table()._replace(on_host=frozenset(on_host))
    parts.membership.table = lambda: table
    request = EngineRequest([1] * 5, 9, temperature=1.0, top_p=0.9, logprobs=2, score_prompt=True)
    sequences = [Sequence(request), Sequence(EngineRequest([1] * 20, 9))]
    sequences[0].blocks, sequences[1].blocks = [0], [1, 2]
    with FakeTensorMode(allow_non_fake_inputs=True), OneDevice():
        run_steps(parts.decoder, 4096)
        waits.clear()
        runner = ModelRunner(parts.decoder, PoolSizes(3, 3, 2), StepLimits(8, 2, 48))
        execute = runner.prepare([Chunk(sequences[0], 0, 5), Chunk(sequences[1], 19, 20)])
        with Failover(parts.dispatcher).attempt() as experts:
            execute(experts, lambda: None)
    *layers, prompt_scores, tokens, scores = waits
    assert (prompt_scores[0], tokens, scores[0]) == ((4,), [(2,)], (1,))
    return layers


def test_no_layer_waits_when_a_local_worker_has_every_expert(folder, waits):
    assert run_step(folder, 1, waits) == []


@pytest.mark.parametrize("family", ["qwen3_next", "qwen4_exp", "nemotron_h", "gemma4", "deepseek_v3"])
def test_no_mixer_waits(family, waits, tmp_path):
    assert run_step(models.save(models.build(family).bfloat16(), tmp_path), 1, waits) == []


def test_each_layer_waits_once_with_more_workers(folder, waits):
    assert run_step(folder, 3, waits) == [[(6, 3), (6, 3)]] * 2  # the ids and the weights


def test_rows_for_cpu_workers_come_with_that_same_wait(folder, waits, monkeypatch):
    def as_a_link_would(self, share, table, out=None):
        assert isinstance(share.x, np.ndarray)
        return self.upload(np.zeros((share.pairs.shape[1], 60), np.float32))

    monkeypatch.setattr(TritonKernels, "experts", as_a_link_would)
    assert run_step(folder, 2, waits, on_host=[0, 1]) == [[(6, 3), (6, 3), (6, 60)]] * 2


def test_a_tensor_left_on_the_host_is_caught(folder, waits, monkeypatch):
    def on_the_host(packed, buffer, name, view=buffers._Packed.view):
        values = view(packed, packed.values, name)
        return values if buffer is packed.values else torch.tensor(values)

    monkeypatch.setattr(buffers._Packed, "view", on_the_host)
    with pytest.raises(AssertionError, match=r"gather_rows.* on the host"):
        run_step(folder, 1, waits)
