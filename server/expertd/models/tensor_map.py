"""Finds every tensor that a model needs in its checkpoint, and reads none of them."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

from expertd.models.families import Interleaved, PerExpert
from expertd.models.spec import LayerSpec, ModelSpec
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Region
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


class Projection(NamedTuple):
    """Matrices that read the same input, to be stacked into one."""

    parts: tuple[StoredMatrix, ...]
    quantizable: bool = True  # a gate is not: it is small, and rounding would change which experts win

    @classmethod
    def of(cls, *parts: StoredMatrix, quantizable: bool = True) -> Self:
        return cls(parts, quantizable)

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.values.shape[0] for part in self.parts), self.parts[0].values.shape[1]


@dataclass(frozen=True)
class LayerTensors:
    """`vectors` and `matrices` have those that its family has, by the names that the decoder knows."""

    vectors: dict[str, Region]
    matrices: dict[str, Projection]
    experts: ExpertLayer | None


@dataclass(frozen=True)
class ModelTensors:
    vectors: dict[str, Region]
    matrices: dict[str, Projection]  # without a "head", the embedding serves as one
    layers: tuple[LayerTensors, ...]

    @property
    def experts(self) -> list[ExpertLayer]:
        """The experts of each layer that has any."""
        return [layer.experts for layer in self.layers if layer.experts]

    @property
    def format(self) -> Format:
        """The format of the dense weights, and the one that quantised ones among them are decoded to."""
        first = self.layers[0].matrices["qkv"].parts[0]
        return (self.matrices["embedding"].parts[0] if first.scales else first).values.format

    def dense(self) -> dict[str, Region | Projection]:
        """Every tensor that the router loads."""
        named: dict[str, Region | Projection] = {**self.vectors, **self.matrices}
        for number, layer in enumerate(self.layers):
            named |= {f"{number}.{name}": one for name, one in (layer.vectors | layer.matrices).items()}
        return named


class TensorIndex(Protocol):
    """A checkpoint's headers, or what a config implies of them."""

    def __contains__(self, name: str) -> bool: ...

    def is_float8(self, name: str) -> bool: ...

    def region(self, name: str, *shape: int, format: Format | None = None) -> Region: ...


class ImpliedTensors:
    """Stands in for the headers of a checkpoint that is not here. Its regions have sizes, and no place."""

    def __init__(self, spec: ModelSpec) -> None:
        self._format = spec.format
        self._quantized = spec.quantization.format if spec.quantization else None

    def __contains__(self, name: str) -> bool:
        """Only optional tensors are asked for."""
        return name.endswith("_blocks") and self._quantized is Format.MXFP4

    def is_float8(self, name: str) -> bool:
        return ".experts." in name  # the others are decoded as they load, so their size is the same

    def region(self, name: str, *shape: int, format: Format | None = None) -> Region:
        return Region(
            0, 0, shape, format or (Format.FLOAT32 if name.endswith("_scale_inv") else self._format)
        )


def find_tensors(spec: ModelSpec, index: TensorIndex) -> ModelTensors:
    finder, shape = _Finder(spec, index, ""), (spec.vocab_size, spec.hidden_size)
    matrices = {"embedding": Projection.of(finder.linear("model.embed_tokens", *shape))}
    layers = tuple(_Finder(spec, index, f"model.layers.{n}.").layer(one) for n, one in enumerate(spec.layers))
    vectors = {"norm": index.region("model.norm.weight", spec.hidden_size)}
    if not spec.tied_head or "lm_head.weight" in index:
        matrices["head"] = Projection.of(finder.linear("lm_head", *shape))
    return ModelTensors(vectors, matrices, layers)


class _Finder:
    def __init__(self, spec: ModelSpec, index: TensorIndex, prefix: str) -> None:
        self._spec, self._index, self._prefix = spec, index, prefix

    def layer(self, layer: LayerSpec) -> LayerTensors:
        spec, hidden_size = self._spec, self._spec.hidden_size
        vectors, matrices = self._latent_attention(layer) if spec.attention.latent else self._attention(layer)
        vectors["attention_norm"] = self._region("input_layernorm.weight", hidden_size)
        vectors["experts_norm"] = self._region("post_attention_layernorm.weight", hidden_size)
        if shape := layer.experts:
            gates = spec.family.gates
            gate = next((name for name in gates if self._has(f"{name}.weight")), gates[0])
            stored = self.linear(gate, shape.experts, hidden_size, bias=spec.family.gate_bias)
            matrices["gate"] = Projection.of(stored, quantizable=False)
            if spec.scoring.sigmoid:
                vectors["choice_bias"] = self._region(f"{gate}.e_score_correction_bias", shape.experts)
        if mlp := layer.dense:
            up = mlp.intermediate_size, hidden_size
            for name, size in {"gate_proj": up, "up_proj": up, "down_proj": up[::-1]}.items():
                matrices[name] = Projection.of(self.linear(f"{mlp.name}.{name}", *size))
            if mlp.gate:
                matrices["dense_gate"] = Projection.of(
                    self.linear(mlp.gate, 1, hidden_size), quantizable=False
                )
        return LayerTensors(vectors, matrices, self._experts(shape) if shape else None)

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
        qkv = [
            self.linear(f"self_attn.{name}_proj", size, hidden_size, bias=how.qkv_bias)
            for name, size in sizes.items()
        ]
        out = self.linear("self_attn.o_proj", hidden_size, sizes["q"], bias=how.out_bias)
        return vectors, {"qkv": Projection.of(*qkv), "out": Projection.of(out)}

    def _latent_attention(self, layer: LayerSpec) -> tuple[dict[str, Region], dict[str, Projection]]:
        how, hidden_size, heads = self._spec.attention, self._spec.hidden_size, layer.heads
        assert how.latent
        q_lora_rank, kv_lora_rank, nope_dim, rope_dim, v_head_dim, _ = how.latent
        vectors = {"kv_norm": self._region("self_attn.kv_a_layernorm.weight", kv_lora_rank)}
        kv_up = self.linear("self_attn.kv_b_proj", heads * (nope_dim + v_head_dim), kv_lora_rank)
        out = self.linear("self_attn.o_proj", hidden_size, heads * v_head_dim, bias=how.out_bias)
        matrices = {"kv_up": Projection.of(kv_up, quantizable=False), "out": Projection.of(out)}
        query_size = heads * (nope_dim + rope_dim)
        if q_lora_rank:
            queries = self.linear("self_attn.q_a_proj", q_lora_rank, hidden_size, bias=how.qkv_bias)
            vectors["q_norm"] = self._region("self_attn.q_a_layernorm.weight", q_lora_rank)
            matrices["q_up"] = Projection.of(self.linear("self_attn.q_b_proj", query_size, q_lora_rank))
        else:
            queries = self.linear("self_attn.q_proj", query_size, hidden_size)
        kv = self.linear(
            "self_attn.kv_a_proj_with_mqa", kv_lora_rank + rope_dim, hidden_size, bias=how.qkv_bias
        )
        matrices["qkv"] = Projection.of(queries, kv)
        return vectors, matrices

    def _experts(self, shape: ExpertShape) -> ExpertLayer:
        forms = self._spec.family.experts
        count, hidden_size, intermediate_size = shape.experts, shape.hidden_size, shape.intermediate_size
        names = next((form for form in forms if any(self._has(name.format(0)) for name in form)), forms[0])
        if isinstance(names, PerExpert):
            up = intermediate_size, hidden_size
            sizes = up, up, up[::-1]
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
        if not (how and how.format is Format.FLOAT8 and self._index.is_float8(self._prefix + name)):
            return StoredMatrix(self._region(name, *shape))
        scales = self._region(f"{name}_scale_inv", *shape[:-2], *how.grid(*shape[-2:]))
        return StoredMatrix(
            self._region(name, *shape, format=Format.FLOAT8), None, replace(scales, block=how.block)
        )

    def _has(self, name: str) -> bool:
        return self._prefix + name in self._index

    def _region(self, name: str, *shape: int, format: Format | None = None) -> Region:
        return self._index.region(self._prefix + name, *shape, format=format)
