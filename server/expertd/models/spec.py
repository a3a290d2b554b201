"""A model's sizes and constants, read from its configuration alone."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expertd.models.families import Attention, DenseMlp, Family, Scales, family_of
from expertd.models.rope import Rope, context_of, may_be_scaled, rope_of
from expertd.runtime.errors import ExpertdError
from expertd.runtime.imports import torch_hidden
from expertd.weights.checkpoint import read_json
from expertd.weights.quantization import Quantization, quantization_of
from expertd_kernels import PLAIN, Activation, ExpertShape, Format, KVShape, Scoring

_ACTIVATIONS = {activation.value: activation for activation in Activation} | {
    "swish": Activation.SILU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}
_POSITIVE = """
    hidden_size intermediate_size moe_intermediate_size vocab_size head_dim num_hidden_layers
    num_attention_heads num_key_value_heads max_position_embeddings logits_scaling rope_theta factor
    partial_rotary_factor decoder_sparse_step n_group topk_group swiglu_limit clip_qkv
    kv_lora_rank q_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class LayerSpec:
    heads: int
    kv: KVShape
    experts: ExpertShape | None
    top_k: int
    dense: DenseMlp | None  # beside the experts, or in their place


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    format: Format  # as the config declares it; the tensors have the last word
    vocab_size: int
    hidden_size: int
    context: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    rope: Rope
    scales: Scales
    tied_head: bool
    attention: Attention
    scoring: Scoring
    activation: Activation
    quantization: Quantization | None
    end_tokens: frozenset[int]

    @property
    def experts(self) -> list[ExpertShape]:
        return [layer.experts for layer in self.layers if layer.experts]


def read_spec(folder: Path) -> ModelSpec:
    family, content = family_of(folder), read_json(folder / "config.json")
    return spec_of(family, content, "config.json", quantization_of(folder), end_tokens(folder))


def spec_of(
    family: Family,
    content: dict[str, Any],
    origin: str,
    quantization: Quantization | None = None,
    more_end_tokens: frozenset[int] = frozenset(),
) -> ModelSpec:
    """`content` is that of a config.json, and `origin` is what errors call it."""
    config = _parse_config(content, origin)
    for name in _POSITIVE:
        value = config.rope_parameters.get(name, getattr(config, name, None))
        if value is not None and not (isinstance(value, int | float) and value > 0):
            raise ExpertdError(f"{name} in {origin} must be a positive number, not {value!r}")
    hidden_size, heads = config.hidden_size, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or hidden_size // heads
    if config.hidden_act not in _ACTIVATIONS:
        raise ExpertdError(
            f"cannot serve activation {config.hidden_act}; use one of {', '.join(_ACTIVATIONS)}"
        )
    activation = _ACTIVATIONS[config.hidden_act]
    attention, scoring, shared = family.attention(config), family.scoring(config), family.shared(config)
    count, intermediate_size = getattr(config, family.num_experts), getattr(config, family.intermediate_size)
    experts = ExpertShape(
        count, hidden_size, intermediate_size, hidden_size, True, activation, family.clamp(config)
    )
    _check_choice(count, config.num_experts_per_tok, scoring, origin)

    def layer(index: int) -> LayerSpec:
        window, latent = family.window(config, index), attention.latent
        if window is not None and window < 1:
            raise ExpertdError(f"sliding_window in {origin} must be a positive number, not {window}")
        kv = (
            KVShape(1, latent.qk_rope_head_dim + latent.kv_lora_rank)
            if latent
            else KVShape(config.num_key_value_heads or heads, head_dim, window)
        )
        if not family.sparse(config, index):
            return LayerSpec(heads, kv, None, 0, DenseMlp("mlp", config.intermediate_size))
        return LayerSpec(
            heads,
            kv,
            experts,
            config.num_experts_per_tok,
            shared if shared and shared.intermediate_size else None,
        )

    layers = tuple(map(layer, range(config.num_hidden_layers)))
    if not any(one.experts for one in layers):
        raise ExpertdError(f"{origin} makes every layer dense; expertd serves only models with experts")
    return ModelSpec(
        family=family,
        format=_format(config, quantised=quantization is not None),
        vocab_size=config.vocab_size,
        hidden_size=hidden_size,
        context=context_of(config),
        layers=layers,
        norm_eps=config.rms_norm_eps,
        rope=rope_of(config, head_dim),
        scales=family.scales(config),
        tied_head=config.tie_word_embeddings,
        attention=attention,
        scoring=scoring,
        activation=activation,
        quantization=quantization,
        end_tokens=more_end_tokens | _token_set(config.eos_token_id),
    )


def _format(config: Any, *, quantised: bool) -> Format:
    declared = str(config.dtype).removeprefix("torch.")
    usual = Format.BFLOAT16 if quantised else Format.FLOAT32
    return next((format for format in PLAIN if format == declared), usual)


def _check_choice(experts: int, top_k: int | None, scoring: Scoring, origin: str) -> None:
    size, rest = divmod(experts, scoring.groups)
    if rest or scoring.top_groups > scoring.groups or (size < 2 and scoring.top_groups < scoring.groups):
        raise ExpertdError(f"n_group and topk_group in {origin} do not fit its {experts} experts")
    if not 1 <= (top_k or 0) <= size * scoring.top_groups:
        raise ExpertdError(f"num_experts_per_tok in {origin} must be from 1 to {size * scoring.top_groups}")


def _parse_config(content: dict[str, Any], origin: str) -> Any:
    """transformers supplies each family's defaults, and reads the spellings of its older versions."""
    with contextlib.nullcontext() if may_be_scaled(content) else torch_hidden():
        from transformers import AutoConfig
    try:
        return AutoConfig.for_model(**content)
    except Exception as error:  # its validators raise several unrelated types
        raise ExpertdError(f"{origin} is not valid: {' '.join(str(error).split())}") from error


def end_tokens(folder: Path, *configured: Any) -> frozenset[int]:
    """Joins those of generation_config.json to the config's own, each an id, a list of ids, or None."""
    path = folder / "generation_config.json"
    return _token_set(*configured, read_json(path).get("eos_token_id") if path.exists() else None)


def _token_set(*declared: Any) -> frozenset[int]:
    lists = [ids if isinstance(ids, list) else [ids] for ids in declared if ids is not None]
    return frozenset(token for ids in lists for token in ids)
