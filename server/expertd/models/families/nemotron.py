"""NVIDIA's Nemotron-H. Each layer is a single sublayer."""

import math

from expertd.models.families.deepseek import sigmoid_scoring
from expertd.models.families.family import Config, Family, Sublayer, activation_of, attention, require_usual
from expertd.models.mixers.attention import Attention
from expertd.models.mixers.recurrent import Mamba2
from expertd.models.rope import NO_ROPE
from expertd.models.sublayers.expert_layouts import Separate, per_expert
from expertd.models.sublayers.feed_forward import Mlp, Moe
from expertd.models.sublayers.residual import PreNorm
from expertd_kernels import ExpertShape, ScanShape


def _mamba(config: Config) -> Mamba2:
    return Mamba2(
        "mixer",
        ScanShape(
            config.mamba_num_heads, config.n_groups, config.ssm_state_size, config.mamba_head_dim, delta=False
        ),
        config.conv_kernel,
        activation_of(config.mamba_hidden_act),
        bias=config.use_bias,
        convolution_bias=config.use_conv_bias,
    )


def _attention(config: Config) -> Attention:
    return attention(config, rope=NO_ROPE, module="mixer", qkv_bias=False, out_bias=False)


def _mlp(config: Config, module: str = "mixer", size: int = 0) -> Mlp:
    return Mlp(module, size or config.intermediate_size, activation_of(config.mlp_hidden_act), gated=False)


def _moe(config: Config) -> Moe:
    size, activation = config.moe_latent_size or config.hidden_size, activation_of(config.mlp_hidden_act)
    return Moe(
        ExpertShape(config.n_routed_experts, size, config.moe_intermediate_size, size, False, activation),
        config.num_experts_per_tok,
        sigmoid_scoring(config),
        _mlp(config, "mixer.shared_experts", config.moe_shared_expert_intermediate_size),
        module="mixer",
        gates=("mixer.gate",),
        layouts=(
            per_expert("mixer.experts"),
            Separate(*(f"mixer.experts.{role}_proj" for role in Separate._fields)),
        ),
        latent=bool(config.moe_latent_size),
    )


def _nemotron(config: Config, layer: int) -> list[Sublayer]:
    require_usual(config, mlp_bias=False, time_step_limit=(0, math.inf))
    match config.layers_block_type[layer]:
        case "linear_attention":
            return [Sublayer(PreNorm("norm"), _mamba(config))]
        case "full_attention":
            return [Sublayer(PreNorm("norm"), _attention(config))]
        case kind:
            return [Sublayer(PreNorm("norm"), _moe(config) if kind == "moe" else _mlp(config))]


FAMILIES = {
    "nemotron_h": Family(
        _nemotron,
        final=lambda config: PreNorm("norm_f"),
        norm_eps="layer_norm_epsilon",
        num_experts="n_routed_experts",
        root="backbone.",
        embeddings=("embeddings", "embedding"),
    )
}
