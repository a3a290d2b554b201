"""Finds every tensor that a model needs in its checkpoint, and reads none of them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from expertd.models.families import Interleaved, PerExpert
from expertd.models.spec import LayerSpec, ModelSpec
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint, Region
from expertd.weights.experts import ExpertLayer, ExpertRegions
from expertd_kernels import ExpertShape, Format


class StoredMatrix(NamedTuple):
    """A matrix, with what goes with it."""

    values: Region
    bias: Region | None = None
    scales: Region | None = None

    def item(self, index: int) -> "StoredMatrix":
        return StoredMatrix(self.values.item(index), *(part and part.item(index) for part in self[1:]))

    def rows(self, start: int, count: int, every: int = 1) -> "StoredMatrix":
        values, bias = (part and part.rows(start, count, every) for part in (self.values, self.bias))
        assert values
        if not self.scales:
            return StoredMatrix(values, bias)
        height = self.scales.block[0]
        if start % height or (every > 1 and height > 1):
            raise ExpertdError("cannot serve experts whose gate and up rows share a block of scales")
        return StoredMatrix(values, bias, self.scales.rows(start // height, -(-count // height), every))


# Matrices that read the same input, to be stacked into one.
Projection = tuple[StoredMatrix, ...]


@dataclass(frozen=True)
class LayerTensors:
    """`vectors` and `matrices` have those that its family has, by the names that the decoder knows."""

    vectors: dict[str, Region]
    matrices: dict[str, Projection]
    experts: ExpertLayer | None
    dense: (
        tuple[StoredMatrix, StoredMatrix, StoredMatrix] | None
    )  # gate, up and down of a shared expert, or of a dense layer


@dataclass(frozen=True)
class ModelTensors:
    embedding: Projection
    layers: tuple[LayerTensors, ...]
    norm: Region
    head: Projection | None  # None: the embedding

    @property
    def experts(self) -> list[ExpertLayer]:
        """Those of the layers that have any."""
        return [layer.experts for layer in self.layers if layer.experts]

    @property
    def format(self) -> Format:
        """That of the dense weights, and the one that quantised ones among them are decoded to."""
        first = self.layers[0].matrices["qkv"][0]
        return self.embedding[0].values.format if first.scales else first.values.format


def find_tensors(spec: ModelSpec, checkpoint: Checkpoint) -> ModelTensors:
    finder = _Finder(spec, checkpoint, "")
    tied = spec.tied_head and "lm_head.weight" not in checkpoint
    return ModelTensors(
        embedding=(finder.linear("model.embed_tokens", spec.vocab_size, spec.hidden_size),),
        layers=tuple(
            _Finder(spec, checkpoint, f"model.layers.{n}.").layer(one) for n, one in enumerate(spec.layers)
        ),
        norm=checkpoint.region("model.norm.weight", spec.hidden_size),
        head=None if tied else (finder.linear("lm_head", spec.vocab_size, spec.hidden_size),),
    )


class _Finder:
    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, prefix: str) -> None:
        self._spec, self._checkpoint, self._prefix = spec, checkpoint, prefix

    def layer(self, layer: LayerSpec) -> LayerTensors:
        spec, hidden_size = self._spec, self._spec.hidden_size
        vectors, matrices = self._latent_attention(layer) if spec.attention.latent else self._attention(layer)
        vectors["attention_norm"] = self._region("input_layernorm.weight", hidden_size)
        vectors["experts_norm"] = self._region("post_attention_layernorm.weight", hidden_size)
        if shape := layer.experts:
            gates = spec.family.gates
            gate = next((name for name in gates if self._has(f"{name}.weight")), gates[0])
            matrices["gate"] = (self.linear(gate, shape.experts, hidden_size, bias=spec.family.gate_bias),)
            if spec.scoring.sigmoid:
                vectors["choice_bias"] = self._region(f"{gate}.e_score_correction_bias", shape.experts)
        dense = None
        if shared := layer.dense:
            gate_matrix, up = (
                self.linear(f"{shared.name}.{name}_proj", shared.intermediate_size, hidden_size)
                for name in ("gate", "up")
            )
            dense = (
                gate_matrix,
                up,
                self.linear(f"{shared.name}.down_proj", hidden_size, shared.intermediate_size),
            )
            matrices |= {"dense_gate": (self.linear(shared.gate, 1, hidden_size),)} if shared.gate else {}
        return LayerTensors(vectors, matrices, self._experts(shape) if shape else None, dense)

    def linear(self, module: str, outputs: int, inputs: int, *, bias: bool = False) -> StoredMatrix:
        stored = self._matrix(f"{module}.weight", outputs, inputs)
        return stored._replace(bias=self._region(f"{module}.bias", outputs)) if bias else stored

    def _attention(self, layer: LayerSpec) -> tuple[dict[str, Region], dict[str, Projection]]:
        how, hidden_size, dim = self._spec.attention, self._spec.hidden_size, layer.kv.head_dim
        sizes = {"q": layer.heads * dim, "k": layer.kv.kv_heads * dim, "v": layer.kv.kv_heads * dim}
        vectors = {"sinks": self._region("self_attn.sinks", layer.heads)} if how.sinks else {}
        for name in "qk" if how.norms else "":
            size = dim if how.norms == "head" else sizes[name]
            vectors[f"{name}_norm"] = self._region(f"self_attn.{name}_norm.weight", size)
        qkv = tuple(
            self.linear(f"self_attn.{name}_proj", size, hidden_size, bias=how.qkv_bias)
            for name, size in sizes.items()
        )
        return vectors, {
            "qkv": qkv,
            "out": (self.linear("self_attn.o_proj", hidden_size, sizes["q"], bias=how.out_bias),),
        }

    def _latent_attention(self, layer: LayerSpec) -> tuple[dict[str, Region], dict[str, Projection]]:
        how, hidden_size, heads = self._spec.attention, self._spec.hidden_size, layer.heads
        assert how.latent
        q_lora_rank, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim, _ = how.latent
        vectors = {"kv_norm": self._region("self_attn.kv_a_layernorm.weight", kv_lora_rank)}
        matrices: dict[str, Projection] = {
            "kv_up": (
                self.linear("self_attn.kv_b_proj", heads * (qk_nope_head_dim + v_head_dim), kv_lora_rank),
            ),
            "out": (self.linear("self_attn.o_proj", hidden_size, heads * v_head_dim, bias=how.out_bias),),
        }
        if q_lora_rank:
            queries = self.linear("self_attn.q_a_proj", q_lora_rank, hidden_size, bias=how.qkv_bias)
            vectors["q_norm"] = self._region("self_attn.q_a_layernorm.weight", q_lora_rank)
            matrices["q_up"] = (
                self.linear("self_attn.q_b_proj", heads * (qk_nope_head_dim + qk_rope_head_dim), q_lora_rank),
            )
        else:
            queries = self.linear(
                "self_attn.q_proj", heads * (qk_nope_head_dim + qk_rope_head_dim), hidden_size
            )
        matrices["qkv"] = (
            queries,
            self.linear(
                "self_attn.kv_a_proj_with_mqa",
                kv_lora_rank + qk_rope_head_dim,
                hidden_size,
                bias=how.qkv_bias,
            ),
        )
        return vectors, matrices

    def _experts(self, shape: ExpertShape) -> ExpertLayer:
        forms, (count, hidden_size, intermediate_size) = (
            self._spec.family.experts,
            (shape.experts, shape.hidden_size, shape.intermediate_size),
        )
        names = next((form for form in forms if any(self._has(name.format(0)) for name in form)), forms[0])
        if isinstance(names, PerExpert):
            sizes = (
                (intermediate_size, hidden_size),
                (intermediate_size, hidden_size),
                (hidden_size, intermediate_size),
            )
            each = [
                [self._matrix(name.format(n), *size) for name, size in zip(names, sizes, strict=True)]
                for n in range(count)
            ]
        else:
            interleaved = isinstance(names, Interleaved)
            find = self._interleaved if interleaved else self._stacked
            halves = (
                [(0, intermediate_size, 2), (1, intermediate_size, 2)]
                if interleaved
                else [(0, intermediate_size, 1), (intermediate_size, intermediate_size, 1)]
            )
            pairs = zip(
                find(names.gate_up, count, 2 * intermediate_size, hidden_size),
                find(names.down, count, hidden_size, intermediate_size),
                strict=True,
            )
            each = [[*(both.rows(*half) for half in halves), down] for both, down in pairs]
        experts = tuple(
            ExpertRegions(*(part for kind in zip(*three, strict=True) for part in kind)) for three in each
        )
        return ExpertLayer(shape.activation, experts, shape.clamp)

    def _stacked(self, name: str, count: int, rows: int, columns: int) -> list[StoredMatrix]:
        return list(map(self._matrix(name, count, rows, columns).item, range(count)))

    def _interleaved(self, name: str, count: int, rows: int, columns: int) -> list[StoredMatrix]:
        bias = self._region(f"{name}_bias", count, rows)
        if not self._has(f"{name}_blocks"):
            values = self._region(name, count, columns, rows)
            return [StoredMatrix(values.item(n).transposed(), bias.item(n)) for n in range(count)]
        blocks = self._region(f"{name}_blocks", count, rows, columns // 32, 16, format=Format.MXFP4)
        scales = self._region(f"{name}_scales", count, rows, columns // 32, format=Format.POWER)
        stacked = StoredMatrix(
            replace(blocks, shape=(count, rows, columns // 2)), bias, replace(scales, block=(1, 32))
        )
        return list(map(stacked.item, range(count)))

    def _matrix(self, name: str, *shape: int) -> StoredMatrix:
        """A quantised checkpoint leaves some as they were."""
        how = self._spec.quantization
        if not (how and how.format is Format.FLOAT8 and self._checkpoint.is_float8(self._prefix + name)):
            return StoredMatrix(self._region(name, *shape))
        scales = self._region(f"{name}_scale_inv", *shape[:-2], *how.grid(*shape[-2:]))
        return StoredMatrix(
            self._region(name, *shape, format=Format.FLOAT8), None, replace(scales, block=how.block)
        )

    def _has(self, name: str) -> bool:
        return self._prefix + name in self._checkpoint

    def _region(self, name: str, *shape: int, format: Format | None = None) -> Region:
        return self._checkpoint.region(self._prefix + name, *shape, format=format)
