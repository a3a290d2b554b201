"""What a family declares, and the pieces that most of them are made of."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from expertd.models.mixers.attention import Attention
from expertd.models.rope import Rope, context_of, rope_of
from expertd.models.sublayers.body import BodySpec
from expertd.models.sublayers.feed_forward import Mlp, Moe
from expertd.models.sublayers.residual import PreNorm, ResidualSpec
from expertd.runtime.errors import ExpertdError, NotNative
from expertd_kernels import Activation, ExpertShape, KVShape

Config: TypeAlias = Any  # transformers', of the text model
_ACTIVATIONS = {activation.value: activation for activation in Activation} | {
    "swish": Activation.SILU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


class Scales(NamedTuple):
    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0
    softcap: float | None = None  # of the logits


class Sublayer(NamedTuple):
    """Its tensors' names follow those of its layer, as in `model.layers.N.`."""

    residual: ResidualSpec
    body: BodySpec


class MtpLayer(NamedTuple):
    """The one layer of a multi-token prediction head. Both its sublayers are pre-norm."""

    attention: Attention
    moe: Moe


@dataclass(frozen=True)
class Family:
    layer: Callable[[Config, int], list[Sublayer]]
    scales: Callable[[Config], Scales] = lambda config: Scales()
    final: Callable[[Config], ResidualSpec] = lambda config: PreNorm("norm")  # what the head reads
    norm_offset: float = 0.0  # added to the stored weights of its norms
    norm_eps: str = "rms_norm_eps"  # the config's names
    num_experts: str = "num_local_experts"
    config_type: str | None = None  # if transformers knows it by another `model_type`
    root: str = "model."  # what the tensors' names start with
    multimodal_root: str = "model.language_model."
    embeddings: tuple[str, ...] = ("embed_tokens",)
    mtp: Callable[[Config], MtpLayer] | None = None  # if its checkpoints may have such a head


def pre_norm_layer(mixer: BodySpec, feed_forward: BodySpec) -> list[Sublayer]:
    return [
        Sublayer(PreNorm("input_layernorm"), mixer),
        Sublayer(PreNorm("post_attention_layernorm"), feed_forward),
    ]


def activation_of(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ExpertdError(f"cannot serve activation {name}; use one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def require_usual(config: Config, **usual: Any) -> None:
    """Leaves a variant to the transformers backend if it changes one of these settings."""
    for name, value in usual.items():
        given = getattr(config, name)
        if given and (tuple(given) if isinstance(given, list) else given) != value:
            raise NotNative(
                f"the native backend cannot serve a {config.model_type} model whose {name} is {given}"
            )


def attention(
    config: Config, window: int | None = None, rope: Rope | None = None, **changes: Any
) -> Attention:
    heads, biased = config.num_attention_heads, getattr(config, "attention_bias", False)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if window is not None and window >= context_of(config):
        window = None
    kv = KVShape(config.num_key_value_heads or heads, head_dim, window)
    return replace(
        Attention(heads, kv, rope or rope_of(config, head_dim), qkv_bias=biased, out_bias=biased), **changes
    )


def window_by_type(config: Config, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


def gated_experts(config: Config, count: int, intermediate_size: int) -> ExpertShape:
    size = config.hidden_size
    return ExpertShape(count, size, intermediate_size, size, True, activation_of(config.hidden_act))


def mlp(config: Config, module: str, intermediate_size: int, **changes: Any) -> Mlp:
    return Mlp(module, intermediate_size, activation_of(config.hidden_act), **changes)


def shared_expert(config: Config, module: str, intermediate_size: int, **changes: Any) -> Mlp | None:
    return mlp(config, module, intermediate_size, **changes) if intermediate_size else None
