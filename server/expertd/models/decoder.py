"""The one decoder. T is a step's tokens, from any number of sequences."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from expertd.models.dense import DenseLoader
from expertd.models.mixers.attention import GroupedAttention, LatentAttention
from expertd.models.moe import Experts
from expertd.models.spec import LayerSpec, ModelSpec
from expertd.models.tensor_map import LayerTensors, ModelTensors
from expertd_kernels import Array, Batch, Expert, ExpertShape, KVCache, Matrix, Norm, Scoring, Share

_SIGMOID: Scoring = Scoring(sigmoid=True, normalize=False)


@dataclass(frozen=True, slots=True)
class TopKGate:
    index: int  # among the layers that have experts, as workers count them
    matrix: Matrix
    top_k: int
    scoring: Scoring


class DenseExpert:
    """A shared expert, or a dense layer's feed-forward. It runs in the router, on the experts' kernels."""

    def __init__(self, spec: ModelSpec, found: LayerTensors, load: DenseLoader) -> None:
        self._kernels = load.kernels
        weights = [load.weight(found.matrices[f"{name}_proj"]) for name in Expert._fields]
        expert = Expert(*weights)
        shape = ExpertShape(1, spec.hidden_size, expert.up.shape[0], spec.hidden_size, True, spec.activation)
        self._table = load.kernels.expert_table(shape, [weight.encoding for weight in weights])
        self._table.put(0, expert)
        self._table.warm_up()
        self._gate = load.matrix(found.matrices["dense_gate"]) if "dense_gate" in found.matrices else None

    def __call__(self, x: Array) -> Array:
        pairs = np.zeros((2, len(x)), np.int32)
        pairs[0] = np.arange(len(x))
        y = self._kernels.experts(Share(x, pairs), self._table)
        return y if self._gate is None else y * self._kernels.gate(x, self._gate, None, 1, _SIGMOID)[2]


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    attend: Callable[[Array, KVCache, Batch], Array]
    out: Matrix
    experts_norm: Norm
    gate: TopKGate | None
    dense: DenseExpert | None


class Decoder:
    def __init__(self, spec: ModelSpec, tensors: ModelTensors, load: DenseLoader) -> None:
        self.spec, self.kernels, self.format = spec, load.kernels, tensors.format
        indices = itertools.count()
        attention = LatentAttention if spec.attention.latent else GroupedAttention

        def gate(layer: LayerSpec, found: LayerTensors) -> TopKGate:
            bias = found.vectors.get("choice_bias")
            scoring = spec.scoring._replace(bias=load.vector(bias) if bias else None)
            return TopKGate(next(indices), load.matrix(found.matrices["gate"]), layer.top_k, scoring)

        self._embedding = load.matrix(tensors.matrices["embedding"])
        self._layers = [
            DecoderLayer(
                attend=attention(spec, layer, found, load),
                out=load.matrix(found.matrices["out"]),
                experts_norm=load.norm(found.vectors["experts_norm"]),
                gate=gate(layer, found) if layer.experts else None,
                dense=DenseExpert(spec, found, load) if layer.dense else None,
            )
            for layer, found in zip(spec.layers, tensors.layers, strict=True)
        ]
        self._norm = load.norm(tensors.vectors["norm"])
        self._head = load.matrix(tensors.matrices["head"]) if "head" in tensors.matrices else self._embedding

    def new_caches(self, blocks: int) -> list[KVCache]:
        return [self.kernels.kv_cache(layer.kv, self.format, blocks) for layer in self.spec.layers]

    def forward(self, tokens: Array, batch: Batch, caches: Sequence[KVCache], experts: Experts) -> Array:
        """Computes the hidden states `[T, D]` of `tokens[T]`, whose keys and values it adds to the caches."""
        kernels, scales = self.kernels, self.spec.scales
        hidden = kernels.embed(self._embedding, tokens, scales.embedding)
        for layer, cache in zip(self._layers, caches, strict=True):
            kernels.linear_add(hidden, layer.attend(hidden, cache, batch), layer.out, scales.residual)

            if not (gate := layer.gate):
                assert layer.dense
                kernels.add(
                    hidden, layer.dense(kernels.normalize(hidden, layer.experts_norm)), scales.residual
                )
                continue
            x, ids, weights = kernels.gate(hidden, gate.matrix, layer.experts_norm, gate.top_k, gate.scoring)
            pending = experts.submit(gate.index, x, ids, weights)
            try:
                if layer.dense:  # while the workers compute
                    kernels.add(hidden, layer.dense(x), scales.residual)
            finally:
                kernels.add(hidden, pending.result(), scales.residual)
        return hidden

    def route(self, layer: int, x: Array) -> tuple[Array, Array, Array, Array | None]:
        """One layer's gate on rows that are already normalised, and its shared expert's output."""
        gate, dense = self._layers[layer].gate, self._layers[layer].dense
        assert gate
        return *self.kernels.gate(x, gate.matrix, None, gate.top_k, gate.scoring), dense(x) if dense else None

    def logits(self, hidden: Array) -> Array:
        return self.kernels.linear(hidden, self._head, self._norm, self.spec.scales.logits)
