"""Qwen, from 2 to the hybrids with Gated DeltaNet."""

from dataclasses import replace

from expertd.models.families.family import (
    Config,
    Family,
    MtpLayer,
    Sublayer,
    activation_of,
    attention,
    gated_experts,
    mlp,
    pre_norm_layer,
    shared_expert,
    window_by_type,
)
from expertd.models.mixers.attention import Attention
from expertd.models.mixers.indexer import Indexer
from expertd.models.mixers.recurrent import GatedDeltaNet
from expertd.models.rope import context_of
from expertd.models.sublayers.feed_forward import Mlp, Moe
from expertd.models.sublayers.ngrams import NgramEmbedding
from expertd.models.sublayers.residual import HyperConnection, PreNorm
from expertd.runtime.errors import NotNative
from expertd_kernels import BLOCK_TOKENS, ScanShape, Scoring


def _moe(config: Config, *, normalize: bool, shared: bool = True) -> Moe:
    size = config.shared_expert_intermediate_size if shared else 0
    return Moe(
        gated_experts(config, config.num_experts, config.moe_intermediate_size),
        config.num_experts_per_tok,
        Scoring(normalize=normalize),
        shared_expert(config, "mlp.shared_expert", size, output_gate="mlp.shared_expert_gate"),
    )


def _feed_forward(config: Config, layer: int, *, shared: bool = True) -> Mlp | Moe:
    if layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step:
        return mlp(config, "mlp", config.intermediate_size)
    return _moe(config, normalize=config.norm_topk_prob, shared=shared)


def _gated_attention(config: Config) -> Attention:
    return attention(config, norms="head", gated=True)


def _hybrid_mixer(config: Config, layer: int, *, grouped: bool = False) -> Attention | GatedDeltaNet:
    if config.layer_types[layer] != "linear_attention":
        return _gated_attention(config)
    heads = config.linear_num_value_heads, config.linear_num_key_heads
    shape = ScanShape(*heads, config.linear_key_head_dim, config.linear_value_head_dim, delta=True)
    taps, activation = config.linear_conv_kernel_dim, activation_of(config.hidden_act)
    return GatedDeltaNet("linear_attn", shape, taps, activation, grouped=grouped)


def _qwen2(config: Config, layer: int) -> list[Sublayer]:
    mixer = attention(config, window_by_type(config, layer), qkv_bias=config.qkv_bias, out_bias=False)
    return pre_norm_layer(mixer, _feed_forward(config, layer))


def _qwen3(config: Config, layer: int) -> list[Sublayer]:
    mixer = attention(config, config.sliding_window, norms="head")
    return pre_norm_layer(mixer, _feed_forward(config, layer, shared=False))


def _qwen3_next(config: Config, layer: int) -> list[Sublayer]:
    return pre_norm_layer(_hybrid_mixer(config, layer, grouped=True), _feed_forward(config, layer))


def _qwen3_5(config: Config, layer: int) -> list[Sublayer]:
    return pre_norm_layer(_hybrid_mixer(config, layer), _moe(config, normalize=True))


def _qwen3_5_mtp(config: Config) -> MtpLayer:
    return MtpLayer(_gated_attention(config), _moe(config, normalize=True))


def _indexed(config: Config, mixer: Attention) -> Attention:
    tokens = config.indexer_compress_ratio
    if not tokens or BLOCK_TOKENS % tokens:
        raise NotNative(f"the native backend needs an indexer_compress_ratio that divides {BLOCK_TOKENS}")
    sizes = config.indexer_n_heads, config.indexer_head_dim, tokens, config.indexer_budget // tokens
    return replace(mixer, indexer=Indexer(*sizes, mixer.rope, context_of(config)))


def _ngrams(config: Config) -> NgramEmbedding:
    return NgramEmbedding(
        config.ngram_size,
        config.heads_per_ngram,
        config.ple_embed_dim,
        config.hc_count,
        config.hidden_size,
        config.ple_conv_kernel_size,
        separator=config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id,
    )


def _streams(config: Config, module: str, *, writes: bool = True) -> HyperConnection:
    return HyperConnection(module, config.hc_count, config.hc_lowrank, writes)


def _qwen4(config: Config, layer: int) -> list[Sublayer]:
    mixer = _hybrid_mixer(config, layer)
    if isinstance(mixer, Attention):
        mixer = _indexed(config, mixer)
    else:
        mixer = replace(mixer, output_gate=activation_of(config.output_gate_type or config.hidden_act))
    return [
        *([Sublayer(PreNorm(None), _ngrams(config))] if layer + 1 in config.ple_layer_ids else []),
        Sublayer(_streams(config, "attn_hyper_connection"), mixer),
        Sublayer(_streams(config, "mlp_hyper_connection"), _moe(config, normalize=config.norm_topk_prob)),
    ]


_QWEN = Family(_qwen2, num_experts="num_experts")
_HYBRID = replace(_QWEN, norm_offset=1.0)
FAMILIES = {
    "qwen2_moe": _QWEN,
    "qwen3_moe": replace(_QWEN, layer=_qwen3),
    "qwen3_next": replace(_HYBRID, layer=_qwen3_next),
    "qwen3_5_moe": replace(_HYBRID, layer=_qwen3_5, mtp=_qwen3_5_mtp),
    "qwen4_exp": replace(
        _HYBRID, layer=_qwen4, final=lambda config: _streams(config, "hyper_connection_mixer", writes=False)
    ),
}
