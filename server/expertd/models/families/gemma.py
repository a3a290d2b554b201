"""Google's Gemma 4."""

from expertd.models.families.family import (
    Config,
    Family,
    Scales,
    Sublayer,
    activation_of,
    attention,
    require_usual,
    window_by_type,
)
from expertd.models.rope import rope_of
from expertd.models.sublayers.expert_layouts import per_expert, stacked
from expertd.models.sublayers.feed_forward import Mlp, ParallelMoe
from expertd.models.sublayers.residual import Sandwich
from expertd.runtime.errors import NotNative
from expertd_kernels import ExpertShape, Scoring


def _gemma(config: Config, layer: int) -> list[Sublayer]:
    if not config.enable_moe_block:
        raise NotNative("this Gemma 4 is dense; expertd serves only models with experts")
    require_usual(
        config, hidden_size_per_layer_input=0, num_kv_shared_layers=0, use_bidirectional_attention="vision"
    )
    own, kind = config.per_layer_config[layer], config.layer_types[layer]
    mixer = attention(
        own,
        window_by_type(config, layer),
        rope_of(own, own.head_dim, kind),
        scale=1.0,
        norms="head",
        value_norm=True,
        keys_as_values=config.attention_k_eq_v and kind != "sliding_attention",
    )
    size, activation = config.hidden_size, activation_of(config.hidden_activation)
    moe = ParallelMoe(
        ExpertShape(config.num_experts, size, config.moe_intermediate_size, size, True, activation),
        config.top_k_experts,
        Scoring(),
        Mlp("mlp", config.intermediate_size, activation),
        gates=("router.proj",),
        layouts=(stacked("experts"), per_expert("experts"), per_expert("moe.experts")),
    )
    return [
        Sublayer(Sandwich("input_layernorm", "post_attention_layernorm"), mixer),
        Sublayer(Sandwich(None, "post_feedforward_layernorm", "layer_scalar"), moe),
    ]


def _scales(config: Config) -> Scales:
    return Scales(embedding=config.hidden_size**0.5, softcap=config.final_logit_softcapping)


FAMILIES = {"gemma4": Family(_gemma, _scales, num_experts="num_experts")}
