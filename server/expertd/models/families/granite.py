"""IBM's Granite, and its hybrid with Mamba 2."""

import math

from expertd.models.families.family import (
    Config,
    Family,
    Scales,
    Sublayer,
    activation_of,
    attention,
    gated_experts,
    pre_norm_layer,
    require_usual,
    shared_expert,
)
from expertd.models.mixers.recurrent import Mamba2
from expertd.models.rope import NO_ROPE
from expertd.models.sublayers.expert_layouts import Stacked, per_expert, stacked
from expertd.models.sublayers.feed_forward import Mlp, Moe
from expertd_kernels import ScanShape, Scoring

_MOE = "block_sparse_moe"


def _scales(config: Config) -> Scales:
    return Scales(config.embedding_multiplier, config.residual_multiplier, 1 / config.logits_scaling)


def _moe(config: Config, shared: Mlp | None = None) -> Moe:
    return Moe(
        gated_experts(config, config.num_local_experts, config.intermediate_size),
        config.num_experts_per_tok,
        Scoring(),
        shared,
        module=_MOE,
        gates=(f"{_MOE}.router.layer", f"{_MOE}.router"),
        layouts=(
            Stacked(f"{_MOE}.input_linear.weight", f"{_MOE}.output_linear.weight"),
            stacked(f"{_MOE}.experts"),
            per_expert(f"{_MOE}.experts"),
        ),
    )


def _granite(config: Config, layer: int) -> list[Sublayer]:
    return pre_norm_layer(attention(config, scale=config.attention_multiplier), _moe(config))


def _mamba(config: Config) -> Mamba2:
    require_usual(config, time_step_limit=(0, math.inf))
    return Mamba2(
        "mamba",
        ScanShape(
            config.mamba_n_heads,
            config.mamba_n_groups,
            config.mamba_d_state,
            config.mamba_d_head,
            delta=False,
        ),
        config.mamba_d_conv,
        activation_of(config.hidden_act),
        bias=config.mamba_proj_bias,
        convolution_bias=config.mamba_conv_bias,
    )


def _hybrid(config: Config, layer: int) -> list[Sublayer]:
    moe = _moe(config, shared_expert(config, "shared_mlp", config.shared_intermediate_size, joined=True))
    if config.layer_types[layer] == "linear_attention":
        return pre_norm_layer(_mamba(config), moe)
    rope = None if config.position_embedding_type == "rope" else NO_ROPE
    return pre_norm_layer(attention(config, rope=rope, scale=config.attention_multiplier), moe)


FAMILIES = {"granitemoe": Family(_granite, _scales), "granitemoehybrid": Family(_hybrid, _scales)}
