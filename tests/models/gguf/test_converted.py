"""What llama.cpp's own converter writes, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from expertd.runtime.errors import ExpertdError
from expertd_kernels import Format
from tests.support import damage, ggufs, models, quantised
from tests.support.engines import Parts
from tests.support.kernels import REFERENCE

pytestmark = pytest.mark.slow

TOKENS = models.random_tokens(0, 70)
SCALED = {"rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 1024}
_QWEN = {"use_sliding_window": False, "mlp_only_layers": []}
# A GGUF file has no place for the settings that these undo.
STORABLE = {
    "granitemoe": {},
    "mixtral": {"sliding_window": None},
    "olmoe": {"clip_qkv": None},
    "qwen2_moe": _QWEN,
    "qwen3_moe": _QWEN,
    "glm4_moe": {"num_nextn_predict_layers": 1},
    "gpt_oss": {"swiglu_limit": 7.0},
    "deepseek_v3": {"rope_parameters": {"rope_type": "yarn", "mscale": 0.8, "mscale_all_dim": 0.8, **SCALED}},
    **{family: {} for family in ("glm4_moe_lite", "kimi_k2", "kimi_k25", "minimax_m2")},
    "gemma4": {"vocab_size": 270},  # the tokenizer's, to which the converter cuts it
    **{family: {} for family in models.HYBRIDS},
    "nemotron_h": {"mamba_head_dim": 32, "vocab_size": 304},
}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
WIDE = {"hidden_size": 96, "intermediate_size": 64, "moe_intermediate_size": 32}
FUSED = ["--fuse-qkv"]
# The family, changes to its config, and the converter's options.
FLOAT32 = {
    **{family: (family, {}, []) for family in STORABLE},
    "biased-untied": ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}, FUSED),
    "llama3-rope": ("mixtral", {"rope_parameters": LLAMA3, "head_dim": 24}, []),
    "linear-rope": (
        "mixtral",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 5e3, "factor": 4.0}},
        [],
    ),
    "yarn": ("qwen3_moe", {"rope_parameters": {"rope_type": "yarn", "beta_fast": 8.0, **SCALED}}, FUSED),
    "glm-groups": ("glm4_moe", {"n_group": 2, "use_qk_norm": False}, FUSED),
    "whole-queries": ("deepseek_v3", {"q_lora_rank": None, "norm_topk_prob": False}, FUSED),
    "latent-experts": ("nemotron_h", {"moe_latent_size": 22}, FUSED),
    "fused-qwen": ("qwen3_5_moe", {}, [*FUSED, "--fuse-gate-up-exps"]),
    "fused-gemma": ("gemma4", {}, FUSED),
    "split": ("granitemoe", {}, ["--split-max-tensors=9", "--no-tensor-first-split"]),
}
Q8_0 = {
    "granitemoe-q8": ("granitemoe", WIDE | {"attention_bias": True}, ["--outtype=q8_0"]),
    "qwen4-q8": ("qwen4_exp", WIDE | {"ple_embed_dim": 128}, ["--outtype=q8_0"]),
    "deepseek-q8": (
        "deepseek_v3",
        WIDE | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 16},
        ["--outtype=q8_0", *FUSED],
    ),
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each case's file, and transformers' logits."""
    root, jobs, expected = tmp_path_factory.mktemp("converted"), [], {}
    for name, (family, changes, options) in (FLOAT32 | Q8_0).items():
        model = models.build(family, **STORABLE[family] | changes)
        expected[name], folder = models.oracle_logits(model, TOKENS), models.save(model, root / name)
        as_published(family, folder)
        if family.startswith(("qwen3_next", "qwen3_5")):
            options = [*options, "--no-mtp"]
        jobs.append((folder, root / f"{name}.gguf", ["--outtype=f32", *options]))

    packed, decoded = quantised.save("gpt_oss", root)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(decoded, **STORABLE["gpt_oss"])
    expected["mxfp4"] = models.oracle_logits(oracle.requires_grad_(False), TOKENS)
    ggufs.convert([*jobs, (packed, root / "mxfp4.gguf", ["--outtype=f32"])])
    files = {name: root / f"{name}.gguf" for name in expected} | {"split": min(root.glob("split-*.gguf"))}
    return {name: (files[name], expected[name]) for name in expected}


def as_published(family, folder):
    """The converter reads configs as they are published, where transformers saves them otherwise."""
    config = (folder / "config.json").read_text()
    if family == "granitemoehybrid":
        config = config.replace("linear_attention", "mamba").replace("full_attention", "attention")
    if family == "qwen4_exp":  # It is read as plain JSON if transformers does not know its type.
        config = config.replace("indexed_attention", "full_attention").replace('"qwen4_exp', '"unknown')
    config = config.replace("Kimi_K25For", "KimiK25For")
    (folder / "config.json").write_text(config)
    if family.startswith("glm4"):
        words = models.tokenizer()
        words.add_tokens(["[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"], special_tokens=True)
        words.save_pretrained(folder)
    if family == "glm4_moe":
        add_a_layer_that_predicts_ahead(folder)


def add_a_layer_that_predicts_ahead(folder):
    tensors = load_file(folder / "model.safetensors")
    ahead = {
        name.replace("layers.2.", "layers.3."): one + 1
        for name, one in tensors.items()
        if "layers.2." in name
    }
    ahead["model.layers.3.eh_proj.weight"] = torch.ones(60, 120)
    save_file(tensors | ahead, folder / "model.safetensors", {"format": "pt"})


def assert_matches(path, expected, kernels=None):
    assert expected.std() > 0.5
    np.testing.assert_allclose(Parts(path, kernels).logits(TOKENS), expected, rtol=0, atol=1e-4)


def test_every_native_family_is_converted():
    assert STORABLE.keys() == models.FAMILIES.keys()


@pytest.mark.parametrize("name", FLOAT32)
def test_float32_logits_match_transformers(converted, name):
    assert_matches(*converted[name])


def test_mxfp4_matches_what_transformers_decodes(converted):
    path, expected = converted["mxfp4"]
    assert_matches(path, expected, REFERENCE)
    source = Parts(path, REFERENCE).source
    assert source.precision == "float32 with experts in MXFP4"
    assert all(layer.readable_in_place for layer in source.experts())


@pytest.mark.parametrize("name", Q8_0)
def test_q8_0_matches_its_decoded_weights(converted, name, tmp_path):
    metadata, tensors = ggufs.read(converted[name][0])
    decoded = ggufs.decoded(tensors)
    tensors["token_embd.weight"] = decoded["token_embd.weight"]  # so that the KV cache is float32 too
    parts = Parts(ggufs.write(tmp_path / "quantised.gguf", metadata, tensors), REFERENCE)
    assert parts.source.tensors.formats()[0] is Format.Q8_0
    assert all(layer.readable_in_place for layer in parts.layers)
    plain = ggufs.write(tmp_path / "plain.gguf", metadata, decoded)
    np.testing.assert_allclose(parts.logits(TOKENS), Parts(plain).logits(TOKENS), rtol=0, atol=1e-4)


def test_deepseek_from_before_its_key_and_value_matrices_were_split(converted, tmp_path):
    path, expected = converted["deepseek_v3"]
    metadata, tensors = ggufs.read(path)
    for layer in range(3):
        keys, values = (tensors.pop(f"blk.{layer}.attn_{name}_b.weight")[0] for name in "kv")
        joined = np.concatenate([keys.swapaxes(1, 2), values], axis=1)
        tensors[f"blk.{layer}.attn_kv_b.weight"] = joined.reshape(-1, joined.shape[2])
    for name in ("key", "value"):
        metadata[f"deepseek2.attention.{name}_length"] = metadata.pop(
            f"deepseek2.attention.{name}_length_mla"
        )
    metadata["deepseek2.attention.head_count_kv"] = 6
    assert_matches(ggufs.write(tmp_path / "old.gguf", metadata, tensors), expected)


def test_deepseek_with_gate_and_up_in_one_tensor(converted, tmp_path):
    path, expected = converted["deepseek_v3"]
    metadata, tensors = ggufs.read(path)
    for layer in (1, 2):
        halves = [tensors.pop(f"blk.{layer}.ffn_{role}_exps.weight")[0] for role in ("gate", "up")]
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
    fused = ggufs.write(tmp_path / "fused.gguf", metadata, tensors)
    assert_matches(fused, expected)
    assert all(layer.readable_in_place for layer in Parts(fused).layers)


def test_mixtral_from_before_its_experts_were_stacked(converted, tmp_path):
    path, expected = converted["mixtral"]
    metadata, tensors = ggufs.read(path)
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{n}"): one for n, one in enumerate(tensors.pop(name)[0])}
    assert_matches(ggufs.write(tmp_path / "old.gguf", metadata, tensors), expected)


def test_qwen4_without_the_size_of_its_indexers_groups_is_refused(converted, tmp_path):
    metadata, tensors = ggufs.read(converted["qwen4_exp"][0])
    path = ggufs.write(
        tmp_path / "m.gguf", metadata | {"qwen4exp.attention.compress_ratios": [0] * 3}, tensors
    )
    with pytest.raises(ExpertdError, match="has no compression ratio for its indexer"):
        Parts(path)


def test_deepseek_v2s_gate_is_refused(converted, tmp_path):
    metadata, tensors = ggufs.read(converted["deepseek_v3"][0])
    path = ggufs.write(tmp_path / "v2.gguf", metadata | {"deepseek2.expert_gating_func": 1}, tensors)
    with pytest.raises(ExpertdError, match="whose gate is not DeepSeek-V3's"):
        Parts(path)


@pytest.mark.timeout(240 * damage.SCALE)
@pytest.mark.parametrize("family", STORABLE)
def test_damaged_metadata_is_read_or_refused_in_one_line(family, converted, tmp_path):
    with damage.Trial(f"GGUF metadata of {family}") as trial:
        damage.fuzz_gguf_metadata(trial, tmp_path / "m.gguf", ggufs.read(converted[family][0]), 8)
