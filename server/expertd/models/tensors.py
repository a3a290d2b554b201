"""Finds every tensor that a model needs in its checkpoint, and reads none of them."""

from dataclasses import dataclass
from typing import NamedTuple

from expertd.models.checkpoint import Checkpoint, Region
from expertd.models.experts import ExpertLayer, ExpertRegions
from expertd.models.families import Family, Stacked
from expertd.models.spec import LayerSpec, ModelSpec
from expertd_kernels import ExpertShape, Format


class Projection(NamedTuple):
    """Matrices that read the same input, to be stacked into one. Either all have a bias or none."""

    weights: tuple[Region, ...]
    biases: tuple[Region, ...] = ()


@dataclass(frozen=True)
class LayerTensors:
    attention_norm: Region
    qkv: Projection
    out: Projection
    experts_norm: Region
    gate: Projection
    experts: ExpertLayer


@dataclass(frozen=True)
class ModelTensors:
    embedding: Projection
    layers: tuple[LayerTensors, ...]
    norm: Region
    head: Projection | None  # None: the embedding

    @property
    def experts(self) -> list[ExpertLayer]:
        return [layer.experts for layer in self.layers]

    @property
    def format(self) -> Format:
        return self.layers[0].qkv.weights[0].format


def find_tensors(spec: ModelSpec, checkpoint: Checkpoint) -> ModelTensors:
    def table(name: str) -> Projection:
        return Projection((checkpoint.region(name, spec.vocab_size, spec.width),))

    return ModelTensors(
        embedding=table("model.embed_tokens.weight"),
        layers=tuple(
            _layer(spec, layer, checkpoint, f"model.layers.{n}.") for n, layer in enumerate(spec.layers)
        ),
        norm=checkpoint.region("model.norm.weight", spec.width),
        head=None if spec.tied_head and "lm_head.weight" not in checkpoint else table("lm_head.weight"),
    )


def _layer(spec: ModelSpec, layer: LayerSpec, checkpoint: Checkpoint, prefix: str) -> LayerTensors:
    def attention(inputs: int, **outputs: int) -> Projection:
        names = {f"{prefix}self_attn.{name}": size for name, size in outputs.items()}
        return Projection(
            tuple(checkpoint.region(f"{name}.weight", size, inputs) for name, size in names.items()),
            tuple(
                checkpoint.region(f"{name}.bias", size) for name, size in names.items() if spec.attention_bias
            ),
        )

    queries, keys = layer.heads * layer.kv.head_dim, layer.kv.kv_heads * layer.kv.head_dim
    gates = spec.family.gates
    gate = next((name for name in gates if prefix + name in checkpoint), gates[0])
    return LayerTensors(
        attention_norm=checkpoint.region(f"{prefix}input_layernorm.weight", spec.width),
        qkv=attention(spec.width, q_proj=queries, k_proj=keys, v_proj=keys),
        out=attention(queries, o_proj=spec.width),
        experts_norm=checkpoint.region(f"{prefix}post_attention_layernorm.weight", spec.width),
        gate=Projection((checkpoint.region(prefix + gate, layer.experts.experts, spec.width),)),
        experts=_experts(spec.family, layer.experts, checkpoint, prefix),
    )


def _experts(family: Family, shape: ExpertShape, checkpoint: Checkpoint, prefix: str) -> ExpertLayer:
    present = (
        names for names in family.experts if any(prefix + name.format(0) in checkpoint for name in names)
    )
    names = next(present, family.experts[0])
    count, width, inner = shape.experts, shape.width, shape.inner

    def expert(index: int) -> ExpertRegions:
        if isinstance(names, Stacked):
            both = checkpoint.region(prefix + names.gate_up, count, 2 * inner, width).item(index)
            down = checkpoint.region(prefix + names.down, count, width, inner).item(index)
            return ExpertRegions(both.rows(0, inner), both.rows(inner, inner), down)
        return ExpertRegions(
            checkpoint.region(prefix + names.gate.format(index), inner, width),
            checkpoint.region(prefix + names.up.format(index), inner, width),
            checkpoint.region(prefix + names.down.format(index), width, inner),
        )

    return ExpertLayer(shape.activation, tuple(map(expert, range(count))))
