"""The one decoder. T is a step's tokens, from any number of sequences."""

from collections.abc import Sequence
from dataclasses import dataclass

from expertd.models.checkpoint import Checkpoint
from expertd.models.dense import DenseLoader
from expertd.models.experts import Experts
from expertd.models.spec import ModelSpec
from expertd.models.tensors import ModelTensors
from expertd_kernels import Array, Batch, Kernels, KVCache, Matrix, Norm


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention_scale: float
    out: Matrix
    experts_norm: Norm
    gate: Matrix
    top_k: int


class Decoder:
    def __init__(
        self, spec: ModelSpec, tensors: ModelTensors, checkpoint: Checkpoint, kernels: Kernels
    ) -> None:
        self.spec, self.kernels = spec, kernels
        self.format = tensors.format
        load = DenseLoader(checkpoint, kernels, spec.norm_eps)
        self._embedding = load.matrix(tensors.embedding)
        self._layers = [
            Layer(
                attention_norm=load.norm(found.attention_norm),
                qkv=load.matrix(found.qkv),
                attention_scale=spec.scales.attention or layer.kv.head_dim**-0.5,
                out=load.matrix(found.out),
                experts_norm=load.norm(found.experts_norm),
                gate=load.matrix(found.gate),
                top_k=layer.top_k,
            )
            for layer, found in zip(spec.layers, tensors.layers, strict=True)
        ]
        self._norm = load.norm(tensors.norm)
        self._head = load.matrix(tensors.head) if tensors.head else self._embedding

    def new_caches(self, blocks: int) -> list[KVCache]:
        return [self.kernels.kv_cache(layer.kv, self.format, blocks) for layer in self.spec.layers]

    def forward(self, tokens: Array, batch: Batch, caches: Sequence[KVCache], experts: Experts) -> Array:
        """The hidden states `[T, D]` of `tokens[T]`, whose keys and values it adds to the caches."""
        kernels, scales = self.kernels, self.spec.scales
        hidden = kernels.embed(self._embedding, tokens, scales.embedding)
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            qkv = kernels.linear(hidden, layer.qkv, layer.attention_norm)
            attended = kernels.attend(qkv, cache, batch, layer.attention_scale)
            kernels.linear_add(hidden, attended, layer.out, scales.residual)

            x, ids, weights = kernels.gate(hidden, layer.gate, layer.experts_norm, layer.top_k)
            kernels.add(hidden, experts.submit(index, x, ids, weights).result(), scales.residual)
        return hidden

    def route(self, layer: int, x: Array) -> tuple[Array, Array, Array]:
        """One layer's gate alone, on rows that are already normalised."""
        return self.kernels.gate(x, self._layers[layer].gate, None, self._layers[layer].top_k)

    def logits(self, hidden: Array) -> Array:
        return self.kernels.linear(hidden, self._head, self._norm, self.spec.scales.logits)
