"""The families whose every layer is grouped-query attention and then experts."""

from dataclasses import replace

from expertd.models.families.family import (
    Config,
    Family,
    Sublayer,
    attention,
    gated_experts,
    pre_norm_layer,
    window_by_type,
)
from expertd.models.sublayers.expert_layouts import Interleaved, per_expert, stacked
from expertd.models.sublayers.feed_forward import Moe
from expertd_kernels import Clamp, Scoring


def _moe(config: Config, scoring: Scoring) -> Moe:
    shape = gated_experts(config, config.num_local_experts, config.intermediate_size)
    return Moe(shape, config.num_experts_per_tok, scoring)


def _named_as_mixtral(moe: Moe) -> Moe:
    layouts = per_expert("block_sparse_moe.experts", ("w1", "w3", "w2")), stacked("mlp.experts")
    return replace(moe, gates=("block_sparse_moe.gate", "mlp.gate"), layouts=layouts)


def _mixtral(config: Config, layer: int) -> list[Sublayer]:
    return pre_norm_layer(
        attention(config, config.sliding_window), _named_as_mixtral(_moe(config, Scoring()))
    )


def _minimax(config: Config, layer: int) -> list[Sublayer]:
    mixer = attention(config, norms="all", qkv_bias=False, out_bias=False)
    return pre_norm_layer(mixer, _named_as_mixtral(_moe(config, Scoring(sigmoid=True))))


def _olmoe(config: Config, layer: int) -> list[Sublayer]:
    mixer = attention(config, norms="all", clip=config.clip_qkv)
    return pre_norm_layer(mixer, _moe(config, Scoring(normalize=config.norm_topk_prob)))


def _gpt_oss(config: Config, layer: int) -> list[Sublayer]:
    moe = _moe(config, Scoring())
    shape = replace(moe.shape, clamp=Clamp(config.swiglu_limit, config.swiglu_alpha))
    layouts = (Interleaved(*stacked("mlp.experts")),)
    moe = replace(moe, shape=shape, gates=("mlp.router",), gate_bias=True, layouts=layouts)
    return pre_norm_layer(attention(config, window_by_type(config, layer), sinks=True), moe)


FAMILIES = {
    "mixtral": Family(_mixtral),
    "olmoe": Family(_olmoe),
    "gpt_oss": Family(_gpt_oss),
    "minimax_m2": Family(_minimax),
}
