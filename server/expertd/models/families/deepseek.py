"""DeepSeek-V3, and the families that have its gate: GLM and Kimi."""

import math
from dataclasses import replace

from expertd.models.families.family import (
    Config,
    Family,
    Sublayer,
    attention,
    gated_experts,
    mlp,
    pre_norm_layer,
    shared_expert,
)
from expertd.models.mixers.latent import Latent
from expertd.models.rope import rope_of
from expertd.models.sublayers.feed_forward import Mlp, Moe
from expertd_kernels import Scoring


def sigmoid_scoring(config: Config) -> Scoring:
    groups = config.n_group or 1, config.topk_group or 1
    return Scoring(True, bool(config.norm_topk_prob), config.routed_scaling_factor, *groups)


def _feed_forward(config: Config, *, dense: bool) -> Mlp | Moe:
    if dense:
        return mlp(config, "mlp", config.intermediate_size)
    return Moe(
        gated_experts(config, config.n_routed_experts, config.moe_intermediate_size),
        config.num_experts_per_tok,
        sigmoid_scoring(config),
        shared_expert(config, "mlp.shared_experts", config.moe_intermediate_size * config.n_shared_experts),
    )


def _after_dense_layers(config: Config, layer: int) -> Mlp | Moe:
    return _feed_forward(config, dense=layer < (config.first_k_dense_replace or 0))


def _latent(config: Config) -> Latent:
    """YaRN lengthens the unrotated dimensions too."""
    rope = config.rope_parameters
    stretch = rope.get("mscale_all_dim") if rope.get("rope_type", "default") != "default" else None
    gain = 1 + 0.1 * stretch * math.log(max(rope["factor"], 1)) if stretch else 1
    return Latent(
        config.num_attention_heads,
        config.q_lora_rank,
        config.kv_lora_rank,
        config.qk_nope_head_dim,
        config.qk_rope_head_dim,
        config.v_head_dim,
        rope_of(config, config.qk_rope_head_dim),
        config.rope_interleave,
        scale=gain**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim),
        bias=config.attention_bias,
    )


def _deepseek(config: Config, layer: int) -> list[Sublayer]:
    return pre_norm_layer(_latent(config), _after_dense_layers(config, layer))


def _glm(config: Config, layer: int) -> list[Sublayer]:
    mixer = attention(config, out_bias=False, norms="head" if config.use_qk_norm else None)
    return pre_norm_layer(mixer, _after_dense_layers(config, layer))


def _glm_lite(config: Config, layer: int) -> list[Sublayer]:
    return pre_norm_layer(
        _latent(config), _feed_forward(config, dense=config.mlp_layer_types[layer] != "sparse")
    )


_DEEPSEEK = Family(_deepseek, num_experts="n_routed_experts")
FAMILIES = {
    "glm4_moe": replace(_DEEPSEEK, layer=_glm),
    "glm4_moe_lite": replace(_DEEPSEEK, layer=_glm_lite),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": replace(_DEEPSEEK, config_type="deepseek_v3"),
    "kimi_k25": replace(_DEEPSEEK, multimodal_root="language_model.model."),
}
