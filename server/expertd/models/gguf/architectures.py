"""Turns a GGUF file's metadata back into the config that transformers has for the model."""

from collections.abc import Callable
from typing import Any, NamedTuple

from expertd.models.families import FAMILIES
from expertd.models.families.family import Family
from expertd.models.gguf.hyperparameters import Hyperparameters
from expertd.runtime.errors import ExpertdError
from expertd.weights.gguf.header import GgufHeader

Config = dict[str, Any]
_SIGMOID_GATING = 2
_NOT_MODELS = {
    "adapter": "a LoRA adapter; merge it into its model with llama-export-lora",
    "mmproj": "a vision projector (mmproj); give the model's own file",
    "clip": "a vision projector (mmproj); give the model's own file",
    "imatrix": "an importance matrix; give the model's own file",
}


def _common(keys: Hyperparameters) -> Config:
    return {
        "vocab_size": keys.rows("token_embd.weight"),
        "hidden_size": keys.get("embedding_length"),
        "intermediate_size": keys.get("feed_forward_length", 0) or keys.rows("_exps.weight"),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys.get("attention.head_count"),
        "head_dim": keys.head_dim,
        "num_experts_per_tok": keys.get("expert_used_count"),
        "max_position_embeddings": keys.get("context_length"),
        "rms_norm_eps": _norm_eps(keys),
        "attention_bias": _has_qkv_bias(keys),
        "rope_parameters": _rope(keys),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # the tokenizer has these
    }


def _norm_eps(keys: Hyperparameters) -> Any:
    """Some of Nemotron's files have it only under the name of a layer norm's."""
    key = "attention.layer_norm_rms_epsilon"
    return keys.get(key, None) or keys.get("attention.layer_norm_epsilon", None) or keys.get(key)


def _has_qkv_bias(keys: Hyperparameters) -> bool:
    return any(keys.has(f"attn_{name}.bias") for name in ("q", "qkv", "kv_a_mqa"))


def _rope(keys: Hyperparameters) -> Config:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear", 0))
    if kind == "none" or (kind in ("linear", "yarn") and not factor):
        return rope
    if kind == "linear":
        return rope | {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        raise ExpertdError(f"cannot serve {keys.name}, whose RoPE scaling is {kind}")
    all_dim = keys.get("rope.scaling.yarn_log_multiplier", 0) * 10 or None  # the converter stores a tenth
    yarn = {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": keys.get(
            "rope.scaling.original_context_length", keys.get("context_length")
        ),
        "attention_factor": keys.get("rope.scaling.yarn_attn_factor", None),
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast", None),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow", None),
        "mscale": all_dim,  # it is not stored, and published models have the two equal
        "mscale_all_dim": all_dim,
    }
    return rope | {key: value for key, value in yarn.items() if value is not None}


def _granite(keys: Hyperparameters) -> Config:
    return {
        "embedding_multiplier": keys.get("embedding_scale", 1.0),
        "attention_multiplier": keys.get("attention.scale", keys.head_dim**-0.5),
        "residual_multiplier": keys.get("residual_scale", 1.0),
        "logits_scaling": keys.get("logit_scale", 1.0),
    }


def _qwen3(keys: Hyperparameters) -> Config:
    width = keys.get("expert_feed_forward_length", None) or keys.rows("ffn_up_exps.weight")
    return {"moe_intermediate_size": width, "norm_topk_prob": True}


def _qwen2(keys: Hyperparameters) -> Config:
    return _qwen3(keys) | {
        "norm_topk_prob": False,
        "qkv_bias": _has_qkv_bias(keys),
        "shared_expert_intermediate_size": keys.rows("ffn_up_shexp.weight"),
    }


def _sigmoid_gated(keys: Hyperparameters) -> Config:
    if keys.get("expert_gating_func", _SIGMOID_GATING) != _SIGMOID_GATING or not keys.has("exp_probs_b.bias"):
        raise ExpertdError(f"cannot serve {keys.name}, whose gate is not DeepSeek-V3's sigmoid with a bias")
    return {
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "n_group": keys.get("expert_group_count", 0) or 1,
        "topk_group": keys.get("expert_group_used_count", 0) or 1,
    }


def _partial_rope(keys: Hyperparameters) -> Config:
    rotated = keys.get("rope.dimension_count", keys.head_dim) / keys.head_dim
    return {"rope_parameters": _rope(keys) | {"partial_rotary_factor": rotated}}


def _glm(keys: Hyperparameters) -> Config:
    return _sigmoid_gated(keys) | _partial_rope(keys) | {"use_qk_norm": keys.has("attn_q_norm.weight")}


def _layer_types(keys: Hyperparameters) -> list[str]:
    recurrent = (keys.has(f"blk.{layer}.ssm_a") for layer in range(keys.layers))
    return ["linear_attention" if is_recurrent else "full_attention" for is_recurrent in recurrent]


def _scan_heads(keys: Hyperparameters) -> tuple[int, int]:
    """Their number and their size."""
    heads = keys.get("ssm.time_step_rank")
    return heads, keys.get("ssm.inner_size") // (heads or 1)


def _qwen_hybrid(keys: Hyperparameters) -> Config:
    heads, head_dim = _scan_heads(keys)
    return (
        _qwen3(keys)
        | _partial_rope(keys)
        | {
            "shared_expert_intermediate_size": keys.rows("ffn_up_shexp.weight"),
            "layer_types": _layer_types(keys),
            "linear_num_value_heads": heads,
            "linear_value_head_dim": head_dim,
            "linear_num_key_heads": keys.get("ssm.group_count"),
            "linear_key_head_dim": keys.get("ssm.state_size"),
            "linear_conv_kernel_dim": keys.get("ssm.conv_kernel"),
        }
    )


def _qwen4(keys: Hyperparameters) -> Config:
    if not keys.get("attention.compress_ratios"):
        raise ExpertdError(
            f"{keys.name} has no compression ratio for its indexer, which the converter loses under a "
            "transformers that knows this model; use another conversion"
        )
    config = _qwen_hybrid(keys) | {
        "output_gate_type": "sigmoid",  # it is not stored, and llama.cpp assumes the same
        "hc_count": keys.get("hyper_connection.count"),
        "hc_lowrank": keys.get("hyper_connection.low_rank"),
        "indexer_n_heads": keys.get("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": keys.get("attention.indexer.key_length"),
        "indexer_budget": keys.get("attention.indexer.top_k"),
        "indexer_compress_ratio": keys.get("attention.compress_ratios"),
    }
    if not (layers := keys.integers("ple.layers", default=[])):
        return config
    size, heads = keys.get("ple.ngram_size"), keys.get("ple.heads_per_ngram")
    return config | {
        "ple_layer_ids": [layer + 1 for layer in layers],
        "ngram_size": size,
        "heads_per_ngram": heads,
        "ple_embed_dim": (size - 1) * heads * keys.get("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": keys.get("ple.conv_kernel"),
        "eos_token_id": keys.get("ple.eos_token_id"),
    }


def _granite_hybrid(keys: Hyperparameters) -> Config:
    heads, head_dim = _scan_heads(keys)
    return _granite(keys) | {
        "shared_intermediate_size": keys.get("expert_shared_feed_forward_length", 0),
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else None,
        "layer_types": _layer_types(keys),
        "mamba_n_heads": heads,
        "mamba_d_head": head_dim,
        "mamba_expand": heads * head_dim // (keys.get("embedding_length") or 1),
        "mamba_n_groups": keys.get("ssm.group_count"),
        "mamba_d_state": keys.get("ssm.state_size"),
        "mamba_d_conv": keys.get("ssm.conv_kernel"),
        "mamba_conv_bias": keys.has("ssm_conv1d.bias"),
        "mamba_proj_bias": keys.has("ssm_in.bias"),
    }


def _nemotron(keys: Hyperparameters) -> Config:
    heads, head_dim = _scan_heads(keys)
    kinds = enumerate(_layer_types(keys))
    return _sigmoid_gated(keys) | {
        "layers_block_type": [
            "moe" if keys.has(f"blk.{n}.ffn_gate_inp.weight") else kind for n, kind in kinds
        ],
        "layer_norm_epsilon": _norm_eps(keys),
        "moe_shared_expert_intermediate_size": keys.rows("ffn_up_shexp.weight"),
        "moe_latent_size": keys.get("moe_latent_size", 0) or None,
        "mamba_num_heads": heads,
        "mamba_head_dim": head_dim,
        "n_groups": keys.get("ssm.group_count"),
        "ssm_state_size": keys.get("ssm.state_size"),
        "conv_kernel": keys.get("ssm.conv_kernel"),
        "use_conv_bias": keys.has("ssm_conv1d.bias"),
        "use_bias": keys.has("ssm_in.bias"),
        "rope_parameters": None,
    }


def _gemma(keys: Hyperparameters) -> Config:
    """The tensor `rope_freqs` says which pairs of a global layer's head turn."""
    sliding, key = keys.per_layer("attention.sliding_window_pattern"), "attention.head_count_kv"
    heads = list(zip(sliding, keys.per_layer(key), strict=True))
    if all(sliding) or not any(sliding):
        raise ExpertdError(f"cannot serve {keys.name}, which lacks either sliding or global layers")
    global_layer = {
        "head_dim": keys.head_dim,
        "num_key_value_heads": keys.uniform(key, [n for slides, n in heads if not slides]),
    }
    return {
        "enable_moe_block": True,
        "top_k_experts": keys.get("expert_used_count"),
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in sliding],
        "sliding_window": keys.get("attention.sliding_window"),
        "head_dim": keys.get("attention.key_length_swa"),
        "num_key_value_heads": keys.uniform(key, [n for slides, n in heads if slides]),
        "per_layer_config": {layer: global_layer for layer, slides in enumerate(sliding) if not slides},
        "attention_k_eq_v": _shares_keys_and_values(keys, sliding.index(False)),
        "rope_parameters": {
            "full_attention": _rope(keys),
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": keys.get("rope.freq_base_swa", 10000.0),
            },
        },
        "final_logit_softcapping": keys.get("final_logit_softcapping", 0.0) or None,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
    }


def _shares_keys_and_values(keys: Hyperparameters, layer: int) -> bool:
    return keys.has(f"blk.{layer}.attn_k.weight") and not keys.has(f"blk.{layer}.attn_v.weight")


def _gpt_oss(keys: Hyperparameters) -> Config:
    rope = _rope(keys)
    return {
        "intermediate_size": keys.get("expert_feed_forward_length"),
        "sliding_window": keys.get("attention.sliding_window"),
        "rope_parameters": rope | {"truncate": False} if rope["rope_type"] == "yarn" else rope,
    }


def _deepseek(keys: Hyperparameters) -> Config:
    """Newer files give the cache's sizes as those of keys and values, and the heads' under `_mla`."""
    if keys.get("attention.temperature_scale", 0):
        raise ExpertdError(f"cannot serve {keys.name}, which scales its attention by the position")
    rope_dim = keys.get("rope.dimension_count")
    return _sigmoid_gated(keys) | {
        "num_key_value_heads": keys.get("attention.head_count"),
        "q_lora_rank": keys.get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.get("attention.kv_lora_rank"),
        "head_dim": rope_dim,
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": keys.get("attention.key_length_mla", keys.head_dim) - rope_dim,
        "v_head_dim": keys.get("attention.value_length_mla", None) or keys.get("attention.value_length"),
    }


class Architecture(NamedTuple):
    model_type: str  # of its text model
    config: Callable[[Hyperparameters], Config] = lambda keys: {}  # beyond what all have
    rope_interleave: bool = False  # whether the converter reorders the rows of queries and keys
    tiled_heads: bool = False  # whether it reorders the value heads of Gated DeltaNet
    named_as: str | None = (
        None  # an older architecture with the same tensors, if the gguf package lacks this one
    )

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type.removesuffix("_text")]


ARCHITECTURES = {
    "granitemoe": Architecture("granitemoe", _granite, rope_interleave=True),
    "llama": Architecture("mixtral", rope_interleave=True),
    "olmoe": Architecture("olmoe"),
    "qwen2moe": Architecture("qwen2_moe", _qwen2),
    "qwen3moe": Architecture("qwen3_moe", _qwen3),
    "glm4moe": Architecture("glm4_moe", _glm),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "deepseek2": Architecture("deepseek_v3", _deepseek),
    "minimax-m2": Architecture("minimax_m2", _partial_rope),
    "qwen3next": Architecture("qwen3_next", _qwen_hybrid),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen_hybrid, tiled_heads=True),
    "qwen4exp": Architecture("qwen4_exp_text", _qwen4, tiled_heads=True, named_as="qwen35moe"),
    "granitehybrid": Architecture("granitemoehybrid", _granite_hybrid, rope_interleave=True),
    "nemotron_h_moe": Architecture("nemotron_h", _nemotron),
    "gemma4": Architecture("gemma4_text", _gemma),
}


def architecture_of(header: GgufHeader, name: str) -> Architecture:
    """Refuses a file that is not a model of a native family."""
    keys = Hyperparameters(header, name)
    if what := _NOT_MODELS.get(str(header.metadata.get("general.type"))) or _NOT_MODELS.get(
        keys.architecture
    ):
        raise ExpertdError(f"{name} is {what}")
    if not header.tensors:
        raise ExpertdError(f"{name} holds no tensors; give a model's file")
    if keys.get("block_count", 0) and not keys.get("expert_count", 0):
        raise ExpertdError(
            f"{name} is a dense {keys.architecture} model; expertd serves only models with experts"
        )
    if keys.architecture not in ARCHITECTURES:
        raise ExpertdError(
            f"cannot serve {name}, whose architecture is {keys.architecture}; "
            f"those of GGUF files may be {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[keys.architecture]


def config_of(header: GgufHeader, name: str) -> Config:
    architecture, keys = architecture_of(header, name), Hyperparameters(header, name)
    own = {
        "model_type": architecture.model_type,
        architecture.family.num_experts: keys.get("expert_count"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    own |= architecture.config(keys)
    if "num_key_value_heads" not in own:
        own["num_key_value_heads"] = keys.get("attention.head_count_kv", keys.get("attention.head_count"))
    config = _common(keys) | own
    rope = config["rope_parameters"] or {}
    rotated = round(config["head_dim"] * rope.get("partial_rotary_factor", 1))
    if "rope_type" in rope and keys.get("rope.dimension_count", rotated) != rotated:
        raise ExpertdError(f"cannot serve {name}, which rotates only a part of each head")
    return config
