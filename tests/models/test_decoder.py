"""The decoder against transformers."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from expertd.config.groups import ModelConfig
from expertd.models.hf.source import TransformersSource
from expertd.models.locate import open_source
from expertd.models.spec import read_spec
from expertd.runtime.errors import ExpertdError
from expertd_kernels.reference import ReferenceKernels
from tests.support import models
from tests.support.engines import Parts

TOKENS = models.random_tokens(0, 70)
SCALED = {"rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 1024}
VARIANTS = {
    "granite": ("granitemoe", {}),
    "biases, untied": ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}),
    "gelu, one expert a token": ("granitemoe", {"hidden_act": "gelu_pytorch_tanh", "num_experts_per_tok": 1}),
    "mixtral with a window": ("mixtral", {}),
    **{family: (family, {}) for family in list(models.FAMILIES)[2:]},
    "qwen3, every other layer": ("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": False}),
    "glm with yarn and groups": (
        "glm4_moe",
        {
            "n_group": 2,
            "use_qk_norm": False,
            "rope_parameters": {"rope_type": "yarn", "partial_rotary_factor": 0.5, **SCALED},
        },
    ),
    "deepseek, whole queries": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
    ),
    **{f"{family}, text only": (family, {"text_only": True}) for family in ("qwen3_5_moe", "gemma4")},
    "qwen3_next with a dense layer": ("qwen3_next", {"mlp_only_layers": [1], "linear_conv_kernel_dim": 1}),
    "qwen4 with longer n-grams": (
        "qwen4_exp",
        {
            "ngram_size": 4,
            "ple_embed_dim": 18,
            "ple_layer_ids": [1, 3],
            "eos_token_id": 7,
            "output_gate_type": None,
        },
    ),
    "qwen4 with groups of one": ("qwen4_exp", {"indexer_compress_ratio": 1, "ple_layer_ids": []}),
    "granite hybrid with rope": (
        "granitemoehybrid",
        {"position_embedding_type": "rope", "mamba_proj_bias": True, "mamba_conv_bias": False},
    ),
    "nemotron with latent experts": (
        "nemotron_h",
        {
            "moe_latent_size": 22,
            "layers_block_type": ["linear_attention", "mlp", "moe", "full_attention", "moe"],
        },
    ),
    "gemma with its own values": ("gemma4", {"attention_k_eq_v": False, "final_logit_softcapping": None}),
    "own head size": ("mixtral", {"head_dim": 24, "sliding_window": None}),
    "linear rope": (
        "mixtral",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0}},
    ),
    "yarn": ("granitemoe", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "llama3 rope": (
        "granitemoe",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **SCALED,
            }
        },
    ),
}


@pytest.mark.parametrize(("family", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_float32_logits_match_transformers(family, changes, tmp_path):
    model = models.build(family, **changes)
    expected = models.oracle_logits(model, TOKENS)
    assert expected.std() > 0.5
    models.save(model, tmp_path)
    for kernels in (None, ReferenceKernels()):
        np.testing.assert_allclose(Parts(tmp_path, kernels).logits(TOKENS), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma4", {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": models.VOCAB}),
        ("nemotron_h", {"time_step_limit": [0.01, 0.5]}),
    ],
)
def test_a_variant_that_the_decoder_lacks_is_left_to_transformers(family, changes, tmp_path):
    folder = models.save(models.build(family, **changes), tmp_path)
    assert isinstance(open_source(folder, ModelConfig(model="")), TransformersSource)
    with pytest.raises(ExpertdError, match=f"whose {next(iter(changes))} is"):
        open_source(folder, ModelConfig(model="", backend="native"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granitemoehybrid", {"mamba_d_state": None}),
        ("granitemoehybrid", {"logits_scaling": None}),
        ("gemma4", {"moe_intermediate_size": None}),
        ("gemma4", {"rope_parameters": {}}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse"]}),
        ("qwen3_next", {"linear_num_key_heads": 4}),
    ],
)
def test_a_config_that_lacks_a_setting_is_refused(family, changes, tmp_path):
    config = models.build(family, text_only=True).config.to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(ExpertdError, match=r"config\.json"):
        read_spec(tmp_path)


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [("qwen3_5_moe", "language_model.", "language_model." * 3), ("nemotron_h", "embeddings.", "embedding.")],
)
def test_names_that_fine_tuning_tools_write_are_found(family, old, new, tmp_path):
    expected = Parts(models.save(models.build(family), tmp_path)).logits(TOKENS)
    models.rename_tensors(tmp_path, lambda name: name.replace(old, new))
    assert (Parts(tmp_path).logits(TOKENS) == expected).all()


def test_an_ngram_table_in_fp8_is_read_from_the_disk_with_its_one_scale(tmp_path):
    model = models.build("qwen4_exp")
    table = model.model.language_model.layers[0].ple.ple_embedding.ngram_embedding.weight
    table.copy_((table * 256).to(torch.float8_e4m3fn).float() / 256)
    path = models.save(model, tmp_path) / "model.safetensors"
    tensors = {name: one.clone() for name, one in load_file(path).items()}
    shards = [name for name in tensors if ".shard_" in name]
    tensors |= {name: (tensors[name] * 256).to(torch.float8_e4m3fn) for name in shards}
    tensors[shards[0].partition("shard_")[0] + "weight_scale"] = torch.tensor([1 / 256]).bfloat16()
    save_file(tensors, path)
    assert len(shards) == 4
    np.testing.assert_allclose(
        Parts(tmp_path).logits(TOKENS), models.oracle_logits(model, TOKENS), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_keep_their_size_and_their_values(dtype, tmp_path):
    parts = Parts(models.save(models.build("granitemoe").to(dtype), tmp_path))
    oracle = models.build("granitemoe")
    for weights in oracle.parameters():
        weights.copy_(weights.to(dtype))
    assert parts.workers[0].stats().resident_bytes == 2 * 8 * 3 * 60 * 37 * 2
    # Keys and values are rounded to float16.
    np.testing.assert_allclose(parts.logits(TOKENS), models.oracle_logits(oracle, TOKENS), rtol=0, atol=5e-3)


@pytest.mark.parametrize(("experts", "workers"), [(8, 3), (4, 5)])
def test_any_number_of_workers_gives_the_bits_of_one(experts, workers, tmp_path):
    models.save(models.build("granitemoe", num_local_experts=experts), tmp_path)
    parts = Parts(tmp_path, workers=workers)
    assert (parts.logits(TOKENS) == Parts(tmp_path).logits(TOKENS)).all()
    stats = [worker.stats() for worker in parts.workers]
    assert sum(s.resident_experts for s in stats) == 2 * experts
    assert sum(s.rows for s in stats) == 2 * 3 * len(TOKENS)
    assert sum(s.misses for s in stats) == 0
