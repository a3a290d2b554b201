"""Gates and settings, with a worker in the test's own process."""

import numpy as np
import pytest
import soft_moe_pytorch
import st_moe_pytorch
import torch
from hypothesis import given
from hypothesis import strategies as st

from expertd.layers.gates import sparse
from expertd.layers.gates.maths import places_in_queue
from expertd.planner.plan import WorkerLimits
from tests.support.kernels import triton_kernels
from tests.support.layers import CASES, Local, distance, tutel_formula


def test_random_routing_matches_the_library_given_its_draws(monkeypatch):
    case = CASES["stmoe-random-threshold"]
    layer = Local(case.files)
    assert distance(layer(case.io["input"]), case.io["output"]) > 1e-2
    monkeypatch.setattr(sparse, "_draws", lambda *_: case.io["route_uniform"])
    assert distance(layer(case.io["input"]), case.io["output"]) <= 1e-4


@given(st.integers(0, 99), st.integers(1, 3), st.integers(1, 9), st.integers(1, 3))
def test_each_queue_takes_first_choices_first(seed, batch, tokens, choices):
    ids = np.random.default_rng(seed).integers(-1, 4, (batch, tokens, choices))
    places = places_in_queue(torch.tensor(ids), 4)
    for sequence in range(batch):
        queued = [0] * 5
        for choice, token in np.ndindex(choices, tokens):
            assert places[sequence, token, choice] == queued[ids[sequence, token, choice]]
            queued[ids[sequence, token, choice]] += 1


@pytest.mark.parametrize("postscore", [True, False])
def test_without_scores_a_gate_only_chooses(postscore):
    case = CASES["tutel-bpr-zero-capacity-quirk"]
    layer = Local(case.files, *case.settings, "apply_scores=false", f"is_postscore={postscore}")
    assert (
        distance(layer(case.io["input"]), tutel_formula(case.state(), case.io["input"], torch.ones_like))
        <= 1e-4
    )


def test_without_scores_scattermoe_needs_no_weights_and_st_moe_sums_its_experts():
    case = CASES["scattermoe-mlp"]
    x, ids = case.io["input"], case.io["expert_idxs"]
    expected = Local(case.files, *case.settings)(x, expert_idxs=ids, expert_p=torch.ones(ids.shape))
    assert Local(case.files, *case.settings, "apply_scores=no")(x, expert_idxs=ids).equal(expected)

    case = CASES["stmoe-top2"]
    state, x = case.state(), case.io["input"][:1, :1]

    def expert(index):
        net = {key.partition(f".{index}.net.")[2]: value for key, value in state.items()}
        up, gate = (x @ net["0.weight"].T + net["0.bias"]).chunk(2, -1)
        return (up * torch.nn.functional.gelu(gate) * net["1.mult_bias"]) @ net["2.weight"].T + net["2.bias"]

    expected = sum(map(expert, (x @ state["gate.to_gates.weight"].T).ravel().topk(2).indices.tolist()))
    assert distance(Local(case.files, "apply_scores=false")(x), expected) <= 1e-4


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_masked_image_and_an_all_masked_sequence_match_the_library(dynamic, tmp_path):
    torch.manual_seed(0)
    module = (
        soft_moe_pytorch.DynamicSlotsSoftMoE(8, num_experts=4)
        if dynamic
        else soft_moe_pytorch.SoftMoE(8, num_slots=2)
    )
    torch.save(module.state_dict(), tmp_path / "layer.pt")
    x, mask = torch.randn(3, 8, 2, 5), torch.rand(3, 10) < torch.tensor([[1], [0.5], [0]])
    with torch.no_grad():
        assert distance(Local([tmp_path / "layer.pt"])(x, mask=mask), module.eval()(x, mask=mask)) <= 1e-4


@pytest.mark.parametrize("name", ["scattermoe-glumlp-bias", "tutel-top1-one-expert"])
def test_biases_and_the_identity_work_on_the_triton_kernels(name):
    case = CASES[name]
    layer = Local(
        case.files, *case.settings, kernels=triton_kernels(), limits=WorkerLimits(expert_memory=16 << 10)
    )
    assert distance(layer(case.io["input"], **case.extras), case.io["output"]) <= 1e-4


def test_an_offloaded_expert_keeps_its_biases_and_its_bits():
    case = CASES["scattermoe-glumlp-bias"]
    x, extras = (
        case.io["input"].repeat(4, 1, 1),
        {name: values.repeat(4, 1) for name, values in case.extras.items()},
    )
    small = Local(case.files, limits=WorkerLimits(expert_memory=8 << 10))
    assert small(x, **extras).equal(Local(case.files)(x, **extras)) and small.worker.stats().cold_bytes


def test_zero_padding_takes_the_same_places_in_the_queues_as_in_the_library(tmp_path):
    torch.manual_seed(0)
    module = st_moe_pytorch.MoE(16, 4, gating_top_n=3, threshold_eval=0.0).eval().requires_grad_(False)
    torch.save(module.state_dict(), tmp_path / "layer.pt")
    x = torch.cat([torch.randn(2, 20, 16), torch.zeros(2, 17, 16)], 1)
    assert distance(Local([tmp_path / "layer.pt"])(x), module(x).outputs) <= 1e-4
