"""Finds every tensor that a model needs in its checkpoint, and reads none of them."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from expertd.models.families import Interleaved, PerExpert, Separate
from expertd.models.spec import LayerSpec, ModelSpec
from expertd.runtime.errors import ExpertdError
from expertd.weights.experts import ExpertLayer, ExpertRegions
from expertd.weights.regions import Region, StoredMatrix
from expertd.weights.tensor_index import TensorIndex
from expertd_kernels import PLAIN, ExpertShape, Format


class Projection(NamedTuple):
    """Matrices that read the same input, to be multiplied as one."""

    parts: tuple[StoredMatrix, ...]
    # A gate is not, and is held in a plain format: it is small, and rounding would change which experts win.
    quantizable: bool = True

    @classmethod
    def of(cls, *parts: StoredMatrix, quantizable: bool = True) -> Self:
        return cls(parts, quantizable)

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]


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
        """The plain format that sets the precision of the KV cache, and of what has to be decoded."""
        stored = (
            one.parts[0].values.format for one in (self.layers[0].matrices["qkv"], self.matrices["embedding"])
        )
        return next((format for format in stored if format in PLAIN), Format.FLOAT16)

    def formats(self, *, dense: bool = True, experts: bool = True) -> list[Format]:
        """Those that the large matrices are stored in, the one with the most bytes first."""
        sizes: Counter[Format] = Counter()
        for tensor in self.dense().values() if dense else ():
            for part in tensor.parts if isinstance(tensor, Projection) and tensor.quantizable else ():
                sizes[part.values.format] += part.values.nbytes
        for layer in self.experts if experts else ():
            for matrix in filter(None, layer.experts[0]):
                sizes[matrix.values.format] += matrix.values.nbytes * len(layer.experts)
        return [format for format, _ in sizes.most_common()]

    def dense(self) -> dict[str, Region | Projection]:
        """Every tensor that the router loads."""
        named: dict[str, Region | Projection] = {**self.vectors, **self.matrices}
        for number, layer in enumerate(self.layers):
            named |= {f"{number}.{name}": one for name, one in (layer.vectors | layer.matrices).items()}
        return named


def find_tensors(spec: ModelSpec, index: TensorIndex) -> ModelTensors:
    finder, shape = _Finder(spec, index, ""), (spec.vocab_size, spec.hidden_size)
    matrices = {"embedding": Projection.of(finder.linear("model.embed_tokens", *shape))}
    layers = tuple(_Finder(spec, index, f"model.layers.{n}.").layer(one) for n, one in enumerate(spec.layers))
    vectors = {"norm": index.region("model.norm.weight", spec.hidden_size)}
    if not spec.tied_head or "lm_head.weight" in index:
        matrices["head"] = Projection.of(finder.linear("lm_head", *shape))
    return ModelTensors(vectors, matrices, layers)


def _rotary_halves(matrix: StoredMatrix, head_dim: int) -> list[StoredMatrix]:
    """Each head's even rows and then its odd ones, since the kernels pair dimension d with d + half."""
    heads = range(0, matrix.shape[0], head_dim)
    return [matrix.rows(head + odd, head_dim // 2, every=2) for head in heads for odd in (0, 1)]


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
        if how.rope_interleave:
            qkv[:2] = [half for matrix in qkv[:2] for half in _rotary_halves(matrix, dim)]
        out = self.linear("self_attn.o_proj", hidden_size, sizes["q"], bias=how.out_bias)
        return vectors, {"qkv": Projection.of(*qkv), "out": Projection.of(out)}

    def _latent_attention(self, layer: LayerSpec) -> tuple[dict[str, Region], dict[str, Projection]]:
        how, hidden_size, heads = self._spec.attention, self._spec.hidden_size, layer.heads
        assert how.latent
        q_lora_rank, kv_lora_rank, nope_dim, rope_dim, v_head_dim, _ = how.latent
        vectors = {"kv_norm": self._region("self_attn.kv_a_layernorm.weight", kv_lora_rank)}
        out = self.linear("self_attn.o_proj", hidden_size, heads * v_head_dim, bias=how.out_bias)
        matrices = {"out": Projection.of(out)}
        if self._has("self_attn.k_b_proj.weight") and not self._has("self_attn.kv_b_proj.weight"):
            matrices["k_up"] = self._per_head("self_attn.k_b_proj.weight", heads, kv_lora_rank, nope_dim)
            matrices["v_up"] = self._per_head("self_attn.v_b_proj.weight", heads, v_head_dim, kv_lora_rank)
        else:
            kv_up = self.linear("self_attn.kv_b_proj", heads * (nope_dim + v_head_dim), kv_lora_rank)
            matrices["kv_up"] = Projection.of(kv_up, quantizable=False)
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

    def _per_head(self, name: str, heads: int, rows: int, columns: int) -> Projection:
        stack = self._matrix(name, heads, rows, columns).values
        return Projection.of(
            StoredMatrix(replace(stack, shape=(heads * rows, stack.shape[-1]))), quantizable=False
        )

    def _experts(self, shape: ExpertShape) -> ExpertLayer:
        forms = self._spec.family.experts
        count, hidden_size, intermediate_size = shape.experts, shape.hidden_size, shape.intermediate_size
        names = next((form for form in forms if any(self._has(name.format(0)) for name in form)), forms[0])
        up = intermediate_size, hidden_size
        sizes = up, up, up[::-1]
        if isinstance(names, Separate):
            stacks = [self._separate(name, count, *size) for name, size in zip(names, sizes, strict=True)]
            each = [[stack.item(n) for stack in stacks] for n in range(count)]
        elif isinstance(names, PerExpert):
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
        experts = tuple(ExpertRegions(*three) for three in each)
        if any(expert.encodings != experts[0].encodings for expert in experts):
            raise ExpertdError(f"the experts of {self._prefix[:-1]} are stored in several formats")
        return ExpertLayer(shape.activation, experts, shape.clamp)

    def _stacked(self, name: str, count: int, rows: int, columns: int) -> list[StoredMatrix]:
        return list(map(self._matrix(name, count, rows, columns).item, range(count)))

    def _separate(self, name: str, count: int, rows: int, columns: int) -> StoredMatrix:
        stack, bias = self._matrix(name, count, rows, columns), name.replace(".weight", ".bias")
        return stack._replace(bias=self._region(bias, count, rows)) if self._has(bias) else stack

    def _interleaved(self, name: str, count: int, rows: int, columns: int) -> list[StoredMatrix]:
        bias = self._region(f"{name}_bias", count, rows)
        if self._index.is_quantized(self._prefix + name):
            return list(map(self._matrix(name, count, rows, columns)._replace(bias=bias).item, range(count)))
        values = self._region(name, count, columns, rows)
        return [StoredMatrix(values.item(n).transposed(), bias.item(n)) for n in range(count)]

    def _matrix(self, name: str, *shape: int) -> StoredMatrix:
        return self._index.matrix(self._prefix + name, *shape)

    def _has(self, name: str) -> bool:
        return self._prefix + name in self._index

    def _region(self, name: str, *shape: int) -> Region:
        return self._index.region(self._prefix + name, *shape)
