"""What each model family does differently. All else is common, and `spec.py` reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from expertd.errors import ExpertdError
from expertd.models.checkpoint import read_json


class Scales(NamedTuple):
    embedding: float = 1.0
    attention: float | None = None  # None: one over the root of the head size
    residual: float = 1.0
    logits: float = 1.0


class Stacked(NamedTuple):
    """`gate_up[E, 2 * inner, D]`, gate rows first, and `down[E, D, inner]`."""

    gate_up: str
    down: str


class OneByOne(NamedTuple):
    """Three tensors an expert. `{}` stands for its index."""

    gate: str
    up: str
    down: str


@dataclass(frozen=True)
class Family:
    """Tensor names follow `model.layers.N.`. Where there are several, a checkpoint may use any."""

    block: str  # the module with the gate and the experts, as transformers now names it
    gates: tuple[str, ...]
    experts: tuple[Stacked | OneByOne, ...]
    scales: Callable[[Any], Scales] = lambda config: Scales()
    window: Callable[[Any, int], int | None] = lambda config, layer: None


FAMILIES = {
    "granitemoe": Family(
        block="block_sparse_moe",
        gates=("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
        experts=(
            Stacked("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
            Stacked("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
        ),
        scales=lambda config: Scales(
            config.embedding_multiplier,
            config.attention_multiplier,
            config.residual_multiplier,
            1 / config.logits_scaling,
        ),
    ),
    "mixtral": Family(
        block="mlp",
        gates=("block_sparse_moe.gate.weight", "mlp.gate.weight"),
        experts=(
            OneByOne(*(f"block_sparse_moe.experts.{{}}.{name}.weight" for name in ("w1", "w3", "w2"))),
            Stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
        ),
        window=lambda config, layer: config.sliding_window,
    ),
}


def family_of(folder: Path) -> Family:
    """Needs only config.json, so a model can be refused before its weights are downloaded."""
    config = read_json(folder / "config.json")
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise ExpertdError(f"cannot serve a model of type {model_type}; the types are {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise ExpertdError("cannot serve a quantised checkpoint; use one in bfloat16, float16 or float32")
    return FAMILIES[model_type]
