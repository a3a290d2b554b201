"""Quantised safetensors checkpoints."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from expertd.models.native import NativeSource
from expertd.planner.plan import WorkerLimits
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import slot_bytes
from expertd.weights.quantization import quantization_of
from expertd.weights.tensor_index import ImpliedIndex, SafetensorsIndex
from expertd_kernels import Format
from tests.support import models, quantised
from tests.support.engines import Parts, implied_requirements
from tests.support.hf import oracle_of
from tests.support.kernels import REFERENCE, ROUNDING
from tests.support.servers import Server

TOKENS = models.random_tokens(0, 40)
FP8_VALUES, FP8_SCALES = 3 * 60 * 29, 2 * 4 * 4 + 8 * 2  # in blocks of 8 by 16
MXFP4_EXPERT = 3 * 64 * 96 * 17 // 32 + 4 * (2 * 96 + 64)  # 17 bytes for 32 values, and float32 biases
LIBRARIES = Path(__file__).parent.parent / "data/quantised-layouts.safetensors"
with safe_open(LIBRARIES, "pt") as file:
    CONFIGS = {case: json.loads(config) for case, config in sorted(file.metadata().items())}
MODULE, SHAPE = "model.layers.0.mlp.down_proj", (32, 96)


@pytest.mark.parametrize(
    ("family", "expert"),
    [
        ("qwen3_moe", FP8_VALUES + 2 * FP8_SCALES),
        ("deepseek_v3", FP8_VALUES + 4 * FP8_SCALES),
        ("gpt_oss", MXFP4_EXPERT),
    ],
)
def test_they_match_transformers_dequantisation_at_their_stored_size_and_offloaded(family, expert, tmp_path):
    packed, decoded = quantised.save(family, tmp_path)
    parts = Parts(packed)
    logits, stats = parts.logits(TOKENS), parts.workers[0].stats()
    expected = models.oracle_logits(oracle_of(decoded), TOKENS)
    if family == "gpt_oss":  # a CPU rounds what meets MXFP4 to 8 bits, and transformers does not
        np.testing.assert_allclose(Parts(packed, REFERENCE).logits(TOKENS), expected, rtol=0, atol=1e-4)
        expected = Parts(packed, ROUNDING).logits(TOKENS)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)
    assert (stats.resident_experts, stats.resident_bytes) == (16, 16 * expert)
    assert implied_requirements(packed).experts.largest == slot_bytes(parts.layers)

    offloaded = Parts(packed, workers=2, limits=WorkerLimits(expert_memory=3 * expert))
    assert (offloaded.logits(TOKENS) == logits).all() and offloaded.workers[0].stats().misses


def declare(folder, config, **others):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config, **others}))
    return folder


def library_case(folder, case, **changes):
    """Saves its matrix and gives what its library decoded. A change to None removes a tensor."""
    named = {tuple(name.split("/")): one for name, one in load_file(LIBRARIES).items()}
    tensors = {name: one.clone() for (own, name), one in named.items() if own == case} | changes
    decoded = tensors.pop("decoded")
    kept = {f"{MODULE}.{name}": one for name, one in tensors.items() if one is not None}
    save_file(kept, declare(folder, CONFIGS[case]) / "model.safetensors")
    return decoded


def stored_matrix(folder):
    return SafetensorsIndex(Checkpoint(folder), quantization_of(folder)).matrix(f"{MODULE}.weight", *SHAPE)


@pytest.mark.parametrize("case", CONFIGS)
def test_a_layout_decodes_exactly_as_its_library_does_and_its_config_implies_its_size(case, tmp_path):
    expected = library_case(tmp_path, case)
    stored, read = stored_matrix(tmp_path), Checkpoint(tmp_path).read
    assert torch.equal(torch.from_numpy(stored.bind(read, read).widened()).to(expected.dtype), expected)
    assert stored.values.is_contiguous == (not re.search("awq|gptq|int8", case))
    assert not (stored.zeros and "-symmetric" in case)

    implied = ImpliedIndex(Format.FLOAT32, quantization_of(tmp_path)).matrix(f"{MODULE}.weight", *SHAPE)
    assert implied.encoding == stored.encoding
    assert [part.nbytes for part in implied.regions] == [part.nbytes for part in stored.regions]


@pytest.fixture(scope="module", params=quantised.LAYOUTS)
def saved(request, tmp_path_factory):
    """A layout's name, and the folders of a model in it and of the same one decoded."""
    return request.param, *quantised.save_layout(request.param, tmp_path_factory.mktemp(request.param))


def test_a_model_matches_transformers_at_its_stored_size(saved):
    _, packed, decoded = saved
    parts = Parts(packed, REFERENCE)
    expected = models.oracle_logits(oracle_of(decoded), TOKENS)
    np.testing.assert_allclose(parts.logits(TOKENS), expected, rtol=0, atol=1e-4)

    held = 0
    for name, one in load_file(packed / "model.safetensors").items():
        if re.search(r"\.experts\.|put_linear", name) and not name.endswith(("g_idx", "input_scale")):
            if name.endswith("qzeros"):  # each is unpacked to a byte
                held += len(one) * parts.checkpoint.describe(name.replace("qzeros", "scales")).shape[1]
            elif name.endswith("_weight_scale_2"):  # each of a stack's matrices has a copy
                held += one.nbytes * 8 * (2 if "gate_up" in name else 1)
            else:
                held += one.nbytes
    assert sum(expert.nbytes for layer in parts.layers for expert in layer.experts) == held
    assert implied_requirements(packed) == parts.requirements


def test_a_model_gives_the_same_bits_offloaded(saved):
    layout, packed, _ = saved
    parts = Parts(packed)
    offloaded = Parts(packed, workers=2, limits=WorkerLimits(expert_memory=3 * slot_bytes(parts.layers)))
    assert (offloaded.logits(TOKENS) == parts.logits(TOKENS)).all() and offloaded.workers[0].stats().misses
    is_rearranged = layout in ("awq", "gptq", "modelopt-stacked", "compressed-int8-stacked")
    assert all(layer.readable_in_place != is_rearranged for layer in parts.layers)


@pytest.mark.slow
def test_two_workers_serve_awq_and_its_single_layers(tmp_path):
    packed, _ = quantised.save_layout("awq", tmp_path)
    parts = Parts(packed)
    expected = torch.from_numpy(parts.logits(TOKENS)).log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]
    x = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)
    with Server(packed, "--workers=2", "--threads=1") as server:
        body = {"model": server.model, "prompt": TOKENS, "max_tokens": 1, "echo": True, "logprobs": 1}
        scores = server.ready().openai.completions.create(**body).choices[0].logprobs.token_logprobs
        y = server.sdk.layer("model.layers.0.mlp")(x)
    np.testing.assert_allclose(scores[1 : len(TOKENS)], expected, rtol=0, atol=1e-4)
    block = oracle_of(tmp_path / "decoded").model.layers[0].mlp(torch.from_numpy(x)[None])[0].numpy()
    assert np.linalg.norm(y - block) < 0.02 * np.linalg.norm(block)  # activations are rounded to int8


def compressed(format="pack-quantized", **weights):
    return quantised.compressed_config(format, all={"num_bits": 4, "group_size": 128} | weights)


GPTQ, AWQ, FP8 = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq"}, {"quant_algo": "FP8"}
REFUSED = {
    "by bitsandbytes": {"quant_method": "bitsandbytes"},
    "by an unnamed method": {"load_in_4bit": True},
    "by mxfp4 with a model other than gpt-oss": {"quant_method": "mxfp4"},
    "by fp8 with e5m2 values": {"quant_method": "fp8", "fmt": "e5m2"},
    "by fp8 with blocks of [8, 8]": {"quant_method": "fp8", "weight_block_size": [8, 8]},
    "by modelopt with the NVFP4_AWQ algorithm": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"},
    "by modelopt with the MXFP8 algorithm": {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}},
    },
    "by gptq with act-order groups": GPTQ | {"desc_act": True},
    "by gptq with 3-bit weights": GPTQ | {"bits": 3},
    "by gptq with 2-bit weights": GPTQ | {"dynamic": {"+:.*experts": {"bits": 2}}},
    "by gptq with groups of 16": GPTQ | {"group_size": 16},
    "by gptq with marlin packing": GPTQ | {"checkpoint_format": "marlin"},
    "by gptq with int16 words": GPTQ | {"pack_dtype": "int16"},
    "by gptq with a rotation": GPTQ | {"rotation": "hadamard"},
    "by awq with gemv packing": AWQ | {"version": "GEMV"},
    "by awq with 8-bit weights": AWQ | {"bits": 8},
    "by compressed-tensors with act-order groups": compressed(actorder="group"),
    "with 2-bit weights": compressed(num_bits=2),
    "with 6-bit float weights": compressed(num_bits=6, type="float"),
    "with 8-bit float weights and torch.uint8 scales": compressed(
        num_bits=8, type="float", scale_dtype="torch.uint8"
    ),
    "with the marlin-24 format": compressed("marlin-24"),
    "with sparsity": compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "with transforms": compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    "is not valid: it has no 'bits'": {"quant_method": "gptq"},
    "is not valid: missing )": compressed(targets=["re:("]),
    "must be an object": compressed() | {"config_groups": ["W4A16"]},
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_variant_that_cannot_be_served_is_named_from_its_config(words, tmp_path):
    with pytest.raises(ExpertdError, match=re.escape(words)) as refusal:
        quantization_of(declare(tmp_path, REFUSED[words]))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("config", "same"),
    [
        (AWQ | {"quant_method": "awq_marlin"}, AWQ),
        (GPTQ | {"quant_method": "gptq_marlin"}, GPTQ),
        (GPTQ, GPTQ | {"sym": False}),  # its zero points are stored in any case, so they are read
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": FP8, "b": {"quant_algo": None}}},
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": FP8}},
        ),
    ],
)
def test_spellings_that_mean_the_same(config, same, tmp_path):
    assert quantization_of(declare(tmp_path, config)) == quantization_of(declare(tmp_path, same)) is not None


def test_gpt_oss_is_refused_in_layouts_that_rebuild_its_experts(tmp_path):
    with pytest.raises(ExpertdError, match="by awq with gpt-oss's experts"):
        quantization_of(declare(tmp_path, AWQ, model_type="gpt_oss"))


@pytest.mark.parametrize(
    "config",
    [
        GPTQ | {"desc_act": True, "static_groups": True},
        GPTQ | {"desc_act": True, "group_size": -1},
        compressed(actorder="weight") | {"sparsity_config": {"format": "dense"}, "transform_config": {}},
    ],
)
def test_act_order_that_leaves_the_groups_in_place_is_served(config, tmp_path):
    assert quantization_of(declare(tmp_path, config)).name == "uint4"


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"},
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8}},
    ],
)
def test_a_quantised_kv_cache_alone_leaves_the_weights_plain(config, tmp_path):
    assert quantization_of(declare(tmp_path, config)) is None


@pytest.mark.parametrize(
    ("file", "content", "method"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 64, "checkpoint_format": "gptq_v2"}, "gptq_v2"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "awq"),
    ],
)
def test_older_tools_keep_their_config_in_a_file_of_its_own(file, content, method, tmp_path):
    (declare(tmp_path, None) / file).write_text(json.dumps(content))
    found = quantization_of(tmp_path)
    assert (found.method, found.scheme_of(MODULE).block) == (method, (1, 64))


def test_hf_quant_config_alone_refuses_a_second_quantisation(tmp_path):
    packed, _ = quantised.save_layout("modelopt-mixed", tmp_path)
    with pytest.raises(ExpertdError, match="already in float8_e4m3fn and nvfp4"):
        NativeSource(packed, Format.INT8)
    assert NativeSource(packed).precision.endswith("with experts in float32 + nvfp4")


MISMATCHES = {
    "act-order groups": ("gptq-4-v1", {"g_idx": torch.arange(96).int() % 3}),
    "weight_g_idx, which reorders": ("compressed-w4a16-symmetric", {"weight_g_idx": torch.zeros(96).int()}),
    "pre_quant_scale, which": ("modelopt-nvfp4", {"pre_quant_scale": torch.ones(96)}),
    "no global scale": ("modelopt-nvfp4", {"weight_scale_2": None}),
    "has no tensor .*weight_zero_point": ("compressed-w4a16-asymmetric", {"weight_zero_point": None}),
    "has no tensor .*weight_scale": ("modelopt-fp8-tensor", {"weight_scale": None}),
    "fits no uint4 scales": ("awq", {"scales": torch.ones(6, 32).half()}),
    "qweight has shape": ("awq", {"qweight": torch.zeros(12, 32).int()}),
    "stored as F8_E5M2": ("modelopt-fp8-tensor", {"weight": torch.zeros(SHAPE).to(torch.float8_e5m2)}),
}


@pytest.mark.parametrize("cause", MISMATCHES)
def test_tensors_that_belie_their_config_are_named(cause, tmp_path):
    case, changes = MISMATCHES[cause]
    library_case(tmp_path, case, **changes)
    with pytest.raises(ExpertdError, match=cause):
        stored_matrix(tmp_path)


def test_packed_tensors_need_a_config(tmp_path):
    library_case(tmp_path, "awq")
    with pytest.raises(ExpertdError, match=r"qweight is quantised, but config\.json has no"):
        stored_matrix(declare(tmp_path, None))
