"""The two forms of attention. Each gives the heads' outputs `[T, heads * size]`, before their projection."""

from dataclasses import replace

import numpy as np

from expertd.models.dense import DenseLoader
from expertd.models.spec import LayerSpec, ModelSpec
from expertd.models.tensor_map import LayerTensors
from expertd_kernels import Array, Batch, Host, KVCache, Weight

_LATENT_EPS = 1e-6  # whatever the config says of the other norms


class GroupedAttention:
    def __init__(self, spec: ModelSpec, layer: LayerSpec, found: LayerTensors, load: DenseLoader) -> None:
        vectors, dim = found.vectors, layer.kv.head_dim
        self._kernels, self._clip = load.kernels, spec.attention.clip
        self._scale = spec.scales.attention or dim**-0.5
        self._norm, self._qkv = load.norm(vectors["attention_norm"]), load.matrix(found.matrices["qkv"])
        self._sinks = load.vector(vectors["sinks"]) if "sinks" in vectors else None
        queries = layer.heads * dim
        columns = {"q_norm": slice(queries), "k_norm": slice(queries, queries + layer.kv.kv_heads * dim)}
        self._norms = [(part, load.norm(vectors[name])) for name, part in columns.items() if name in vectors]

    def __call__(self, hidden: Array, cache: KVCache, batch: Batch) -> Array:
        kernels = self._kernels
        qkv = kernels.linear(hidden, self._qkv, self._norm)
        for columns, norm in self._norms:
            qkv[:, columns] = kernels.normalize(qkv[:, columns], norm)
        if self._clip:
            qkv = qkv.clip(-self._clip, self._clip)
        return kernels.attend(qkv, cache, batch, self._scale, self._sinks)


class LatentAttention:
    """The cache holds a token's rotated key and its compressed vector, as one head that all queries share.

    So keys and values are never expanded: their matrices go onto each query, and onto each head's result.
    """

    def __init__(self, spec: ModelSpec, layer: LayerSpec, found: LayerTensors, load: DenseLoader) -> None:
        assert spec.attention.latent and spec.scales.attention
        vectors, matrices = found.vectors, found.matrices
        sizes = self._sizes = spec.attention.latent
        self._kernels, self._heads, self._scale = load.kernels, layer.heads, spec.scales.attention
        self._norm, self._down = load.norm(vectors["attention_norm"]), load.matrix(matrices["qkv"])
        self._kv_norm = load.norm(vectors["kv_norm"], _LATENT_EPS)
        self._q_up = None
        if sizes.q_lora_rank:
            self._q_up = load.matrix(matrices["q_up"]), load.norm(vectors["q_norm"], _LATENT_EPS)
        if "kv_up" not in matrices:
            self._keys, self._values = load.matrix(matrices["k_up"]), load.matrix(matrices["v_up"])
            return
        up = load.weight(matrices["kv_up"])
        per_head = up.values.reshape(layer.heads, -1, sizes.kv_lora_rank)
        keys, values = np.split(per_head, [sizes.qk_nope_head_dim], axis=1)
        self._keys = load.kernels.matrix(_stacked(up, keys.swapaxes(1, 2)))
        self._values = load.kernels.matrix(_stacked(up, values))

    def __call__(self, hidden: Array, cache: KVCache, batch: Batch) -> Array:
        kernels, heads, tokens = self._kernels, self._heads, len(hidden)
        nope_dim, rope_dim = self._sizes.qk_nope_head_dim, self._sizes.qk_rope_head_dim
        cached_dim = rope_dim + self._sizes.kv_lora_rank
        down = kernels.linear(hidden, self._down, self._norm)
        queries, compressed, key = down[:, :-cached_dim], down[:, -cached_dim:-rope_dim], down[:, -rope_dim:]
        if self._q_up:
            queries = kernels.linear(queries, *self._q_up)
        queries = queries.reshape((tokens, heads, -1))

        qkv = kernels.zeros(tokens, (heads + 2) * cached_dim).reshape((tokens, heads + 2, -1))
        self._put_rotated(qkv[:, :heads], queries[..., nope_dim:])
        self._put_rotated(qkv[:, heads:], key[:, None])
        qkv[:, :heads, rope_dim:] = kernels.linear_heads(queries[..., :nope_dim], self._keys)
        qkv[:, heads:, rope_dim:] = kernels.normalize(compressed, self._kv_norm)[:, None]
        attended = kernels.attend(qkv.reshape((tokens, -1)), cache, batch, self._scale)
        latents = attended.reshape((tokens, heads, -1))[..., rope_dim:]
        return kernels.linear_heads(latents, self._values).reshape((tokens, -1))

    def _put_rotated(self, target: Array, values: Array) -> None:
        """The kernels pair dimension d with d + half."""
        half = self._sizes.qk_rope_head_dim // 2
        if self._sizes.rope_interleave:
            target[..., :half], target[..., half : 2 * half] = values[..., ::2], values[..., 1::2]
        else:
            target[..., : 2 * half] = values


def _stacked(like: Weight, matrices: Host) -> Weight:
    return replace(like, values=np.ascontiguousarray(matrices).reshape(-1, matrices.shape[2]))
