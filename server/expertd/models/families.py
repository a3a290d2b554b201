"""What each model family does differently. All else is common, and `spec.py` reads it.

A family's functions take its transformers config, and some also a layer's index.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import read_json
from expertd.weights.quantization import quantization_of
from expertd_kernels import Clamp, Scoring


class Scales(NamedTuple):
    embedding: float = 1.0
    attention: float | None = None  # None: one over the root of the head size
    residual: float = 1.0
    logits: float = 1.0


class Stacked(NamedTuple):
    """`gate_up[E, 2 * intermediate_size, D]`, gate rows first, and `down[E, D, intermediate_size]`."""

    gate_up: str
    down: str


class Interleaved(NamedTuple):
    """As `Stacked`, but gate and up rows alternate, each has a `_bias`, and plain ones are transposed."""

    gate_up: str
    down: str


class Separate(NamedTuple):
    """A stack `[E, out, in]` for each role. One named `.weight` may have a `.bias` beside it."""

    gate: str
    up: str
    down: str


class PerExpert(NamedTuple):
    """Three tensors an expert. `{}` stands for its index."""

    gate: str
    up: str
    down: str


class Latent(NamedTuple):
    """Attention whose keys and values come from one compressed vector a token."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope_interleave: bool  # whether rotated pairs are neighbours


class Attention(NamedTuple):
    qkv_bias: bool = False
    out_bias: bool = False
    norms: Literal["head", "all"] | None = None  # of queries and keys
    clip: float | None = None
    sinks: bool = False
    latent: Latent | None = None
    rope_interleave: bool = False  # whether the stored rows of a rotated pair are neighbours


class DenseMlp(NamedTuple):
    """An expert that every token takes, perhaps weighted by a sigmoid gate."""

    name: str
    intermediate_size: int
    gate: str | None = None


def _biased(config: Any) -> Attention:
    biased = getattr(config, "attention_bias", False)
    return Attention(biased, biased)


def _window_by_type(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


PER_EXPERT = PerExpert(*(f"mlp.experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down")))
_STACKED = Stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj")


@dataclass(frozen=True)
class Family:
    """Tensor names follow `model.layers.N.`. Where there are several, a checkpoint may use any."""

    block: str = "mlp"  # the module with the gate and the experts, as transformers now names it
    gates: tuple[str, ...] = ("mlp.gate",)
    experts: tuple[Stacked | Interleaved | Separate | PerExpert, ...] = (PER_EXPERT, _STACKED)
    num_experts: str = "num_local_experts"  # the config's names
    intermediate_size: str = "intermediate_size"
    gate_bias: bool = False
    scales: Callable[[Any], Scales] = lambda config: Scales()
    attention: Callable[[Any], Attention] = _biased
    window: Callable[[Any, int], int | None] = lambda config, layer: None
    sparse: Callable[[Any, int], bool] = lambda config, layer: True
    scoring: Callable[[Any], Scoring] = lambda config: Scoring()
    shared: Callable[[Any], DenseMlp | None] = lambda config: None
    clamp: Callable[[Any], Clamp | None] = lambda config: None


def _latent_scale(config: Any) -> float:
    """YaRN lengthens the unrotated dimensions too."""
    rope = config.rope_parameters
    stretch = rope.get("mscale_all_dim") if rope.get("rope_type", "default") != "default" else None
    gain = 1 + 0.1 * stretch * math.log(max(rope["factor"], 1)) if stretch else 1
    return gain**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)


_QWEN = Family(
    num_experts="num_experts",
    intermediate_size="moe_intermediate_size",
    sparse=lambda c, layer: layer not in c.mlp_only_layers and (layer + 1) % c.decoder_sparse_step == 0,
    scoring=lambda c: Scoring(normalize=c.norm_topk_prob),
)
_DEEPSEEK = Family(
    num_experts="n_routed_experts",
    intermediate_size="moe_intermediate_size",
    sparse=lambda c, layer: layer >= (c.first_k_dense_replace or 0),
    scoring=lambda c: Scoring(
        True, bool(c.norm_topk_prob), c.routed_scaling_factor, c.n_group or 1, c.topk_group or 1
    ),
    shared=lambda c: DenseMlp("mlp.shared_experts", c.moe_intermediate_size * c.n_shared_experts),
)

FAMILIES = {
    "granitemoe": Family(
        block="block_sparse_moe",
        gates=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        experts=(
            Stacked("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
            Stacked("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
            PerExpert(*(name.replace("mlp", "block_sparse_moe") for name in PER_EXPERT)),
        ),
        scales=lambda c: Scales(
            c.embedding_multiplier, c.attention_multiplier, c.residual_multiplier, 1 / c.logits_scaling
        ),
    ),
    "mixtral": Family(
        gates=("block_sparse_moe.gate", "mlp.gate"),
        experts=(
            PerExpert(*(f"block_sparse_moe.experts.{{}}.{name}.weight" for name in ("w1", "w3", "w2"))),
            _STACKED,
        ),
        window=lambda c, layer: c.sliding_window,
    ),
    "olmoe": Family(
        attention=lambda c: _biased(c)._replace(norms="all", clip=c.clip_qkv),
        scoring=_QWEN.scoring,
    ),
    "qwen2_moe": replace(
        _QWEN,
        attention=lambda c: Attention(qkv_bias=c.qkv_bias),
        window=_window_by_type,
        shared=lambda c: DenseMlp(
            "mlp.shared_expert", c.shared_expert_intermediate_size, "mlp.shared_expert_gate"
        ),
    ),
    "qwen3_moe": replace(
        _QWEN, attention=lambda c: _biased(c)._replace(norms="head"), window=lambda c, layer: c.sliding_window
    ),
    "glm4_moe": replace(
        _DEEPSEEK, attention=lambda c: Attention(c.attention_bias, norms="head" if c.use_qk_norm else None)
    ),
    "gpt_oss": Family(
        gates=("mlp.router",),
        gate_bias=True,
        experts=(Interleaved(*_STACKED),),
        attention=lambda c: _biased(c)._replace(sinks=True),
        window=_window_by_type,
        clamp=lambda c: Clamp(c.swiglu_limit, c.swiglu_alpha),
    ),
    "deepseek_v3": replace(
        _DEEPSEEK,
        scales=lambda c: Scales(attention=_latent_scale(c)),
        attention=lambda c: _biased(c)._replace(
            latent=Latent(
                c.q_lora_rank,
                c.kv_lora_rank,
                c.qk_nope_head_dim,
                c.qk_rope_head_dim,
                c.v_head_dim,
                c.rope_interleave,
            )
        ),
    ),
}


def family_of(folder: Path) -> Family:
    """Needs only config.json, so a model can be refused before its weights are downloaded."""
    config = read_json(folder / "config.json")
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise ExpertdError(f"cannot serve a model of type {model_type}; the types are {', '.join(FAMILIES)}")
    quantization_of(folder)
    return FAMILIES[model_type]
