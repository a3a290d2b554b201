"""A model's sizes and constants, read from its configuration alone."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expertd.errors import ExpertdError
from expertd.imports import torch_hidden
from expertd.models.checkpoint import read_json
from expertd.models.families import Family, Scales, family_of
from expertd.models.rope import Rope, may_be_scaled, rope_of
from expertd_kernels import Activation, ExpertShape, Format, KVShape

_ACTIVATIONS = {activation.value: activation for activation in Activation} | {
    "swish": Activation.SILU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}
_POSITIVE = (
    *(
        "hidden_size",
        "intermediate_size",
        "vocab_size",
        "head_dim",
        "num_hidden_layers",
        "num_attention_heads",
    ),
    *(
        "num_key_value_heads",
        "max_position_embeddings",
        "sliding_window",
        "logits_scaling",
        "rope_theta",
        "factor",
    ),
)


@dataclass(frozen=True)
class LayerSpec:
    heads: int
    kv: KVShape
    experts: ExpertShape
    top_k: int


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    format: Format  # as the config declares it; the tensors have the last word
    vocab_size: int
    width: int
    context: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    rope: Rope
    scales: Scales
    tied_head: bool
    attention_bias: bool
    end_tokens: frozenset[int]


def read_spec(folder: Path) -> ModelSpec:
    family, config = family_of(folder), _read_config(folder)
    for name in _POSITIVE:
        value = config.rope_parameters.get(name, getattr(config, name, None))
        if value is not None and not (isinstance(value, int | float) and value > 0):
            raise ExpertdError(f"{name} in config.json must be a positive number, not {value!r}")
    width, heads = config.hidden_size, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or width // heads
    if config.hidden_act not in _ACTIVATIONS:
        raise ExpertdError(
            f"cannot serve activation {config.hidden_act}; use one of {', '.join(_ACTIVATIONS)}"
        )
    activation = _ACTIVATIONS[config.hidden_act]
    experts = ExpertShape(config.num_local_experts, width, config.intermediate_size, width, True, activation)
    if not 1 <= config.num_experts_per_tok <= experts.experts:
        raise ExpertdError(f"num_experts_per_tok in config.json must be from 1 to {experts.experts}")

    def layer(index: int) -> LayerSpec:
        kv = KVShape(config.num_key_value_heads, head_dim, family.window(config, index))
        return LayerSpec(heads, kv, experts, config.num_experts_per_tok)

    return ModelSpec(
        family=family,
        format=next((f for f in Format if str(config.dtype) == f"torch.{f}"), Format.FLOAT32),
        vocab_size=config.vocab_size,
        width=width,
        context=config.max_position_embeddings,
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        norm_eps=config.rms_norm_eps,
        rope=rope_of(config, head_dim),
        scales=family.scales(config),
        tied_head=config.tie_word_embeddings,
        attention_bias=getattr(config, "attention_bias", False),
        end_tokens=_end_tokens(folder, config),
    )


def _read_config(folder: Path) -> Any:
    """transformers supplies each family's defaults, and reads the spellings of its older versions."""
    content = read_json(folder / "config.json")
    with contextlib.nullcontext() if may_be_scaled(content) else torch_hidden():
        from transformers import AutoConfig
    try:
        return AutoConfig.for_model(**content)
    except Exception as error:  # its validators raise several unrelated types
        raise ExpertdError(
            f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}"
        ) from error


def _end_tokens(folder: Path, config: Any) -> frozenset[int]:
    path = folder / "generation_config.json"
    declared = [config.eos_token_id, read_json(path).get("eos_token_id") if path.exists() else None]
    lists = [ids if isinstance(ids, list) else [ids] for ids in declared if ids is not None]
    return frozenset(token for ids in lists for token in ids)
