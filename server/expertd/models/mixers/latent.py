"""Latent attention, whose keys and values come from one compressed vector a token."""

from dataclasses import dataclass, replace

import numpy as np

from expertd.models.finder import Finder
from expertd.models.mixers.mixer import Mixer, paged_sizes
from expertd.models.rope import Rope
from expertd.models.state import BatchKey, PoolSizes, StateSizes, StepInputs
from expertd.models.sublayers.body import BodySpec, SublayerBody, SublayerLoader
from expertd.weights.regions import StoredMatrix
from expertd_kernels import Array, Format, Host, KVCache, KVShape, Weight

_LATENT_EPS = 1e-6  # whatever the config says of the other norms


@dataclass(frozen=True)
class Latent(BodySpec):
    heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope: Rope
    rope_interleave: bool  # whether rotated pairs are neighbours
    scale: float
    bias: bool

    @property
    def kv(self) -> KVShape:
        return KVShape(1, self.qk_rope_head_dim + self.kv_lora_rank, latent_dim=self.kv_lora_rank)

    @property
    def scratch(self) -> int:
        return 4 * self.heads * self.kv.head_dim

    @property
    def batch_keys(self) -> list[BatchKey]:
        return [BatchKey(False, self.rope)]

    def state_sizes(self, format: Format) -> StateSizes:
        return paged_sizes(self.kv, format)

    def find(self, tensors: Finder) -> None:
        heads, rank, nope_dim, bias = self.heads, self.kv_lora_rank, self.qk_nope_head_dim, self.bias
        tensors.add_norm("kv_norm", "self_attn.kv_a_layernorm", rank)
        out = tensors.linear("self_attn.o_proj", tensors.hidden_size, heads * self.v_head_dim, bias=bias)
        tensors.add_projection("out", out)
        if tensors.first("self_attn.kv_b_proj", "self_attn.k_b_proj") == "self_attn.k_b_proj":
            for role, shape in {"k": (rank, nope_dim), "v": (self.v_head_dim, rank)}.items():
                stack = tensors.matrix(f"self_attn.{role}_b_proj.weight", heads, *shape).values
                joined = StoredMatrix(replace(stack, shape=(heads * shape[0], stack.shape[-1])))
                tensors.add_projection(f"{role}_up", joined, quantizable=False)
        else:
            kv_up = tensors.linear("self_attn.kv_b_proj", heads * (nope_dim + self.v_head_dim), rank)
            tensors.add_projection("kv_up", kv_up, quantizable=False)
        query_size = heads * (nope_dim + self.qk_rope_head_dim)
        if self.q_lora_rank:
            queries = tensors.linear("self_attn.q_a_proj", self.q_lora_rank, bias=bias)
            tensors.add_norm("q_norm", "self_attn.q_a_layernorm", self.q_lora_rank)
            tensors.add_projection("q_up", tensors.linear("self_attn.q_b_proj", query_size, self.q_lora_rank))
        else:
            queries = tensors.linear("self_attn.q_proj", query_size)
        compressed = tensors.linear("self_attn.kv_a_proj_with_mqa", self.kv.head_dim, bias=bias)
        tensors.add_projection("in", queries, compressed)

    def load(self, load: SublayerLoader) -> SublayerBody:
        return _LatentAttention(self, load)


class _LatentAttention(Mixer):
    """The cache holds a token's rotated key and its compressed vector, as one head that all queries share.

    So keys and values are never expanded: their matrices go onto each query, and onto each head's result.
    """

    def __init__(self, spec: Latent, load: SublayerLoader) -> None:
        super().__init__(load)
        self._spec, self._batch = spec, spec.batch_keys[0]
        self._down, self._kv_norm = load.matrix("in"), load.norm("kv_norm", _LATENT_EPS)
        self._q_up = (load.matrix("q_up"), load.norm("q_norm", _LATENT_EPS)) if spec.q_lora_rank else None
        if "kv_up" not in load.found.matrices:
            self._keys, self._values = load.matrix("k_up"), load.matrix("v_up")
            return
        up = load.dense.weight(load.found.matrices["kv_up"])
        per_head = up.values.reshape(spec.heads, -1, spec.kv_lora_rank)
        keys, values = np.split(per_head, [spec.qk_nope_head_dim], axis=1)
        self._keys = load.kernels.matrix(_stacked(up, keys.swapaxes(1, 2)))
        self._values = load.kernels.matrix(_stacked(up, values))

    def new_state(self, pools: PoolSizes, format: Format) -> KVCache:
        return self._kernels.kv_cache(self._spec.kv, format, pools.blocks)

    def mix(self, x: Array, state: KVCache, step: StepInputs) -> Array:
        kernels, spec, heads, tokens = self._kernels, self._spec, self._spec.heads, len(x)
        nope_dim, rope_dim, cached_dim = spec.qk_nope_head_dim, spec.qk_rope_head_dim, state.shape.head_dim
        down = kernels.linear(x, self._down, self._norm)
        queries, compressed, key = down[:, :-cached_dim], down[:, -cached_dim:-rope_dim], down[:, -rope_dim:]
        if self._q_up:
            queries = kernels.linear(queries, *self._q_up)
        queries = queries.reshape((tokens, heads, -1))

        qk = kernels.zeros(tokens, (heads + 1) * cached_dim).reshape((tokens, heads + 1, -1))
        self._put_rotated(qk[:, :heads], queries[..., nope_dim:])
        self._put_rotated(qk[:, heads], key)
        qk[:, :heads, rope_dim:] = kernels.linear_heads(queries[..., :nope_dim], self._keys)
        qk[:, heads, rope_dim:] = kernels.normalize(compressed, self._kv_norm)
        latents = kernels.attend(qk.reshape((tokens, -1)), state, step.batches[self._batch], spec.scale)
        return kernels.linear_heads(latents.reshape((tokens, heads, -1)), self._values).reshape((tokens, -1))

    def _put_rotated(self, target: Array, values: Array) -> None:
        """The kernels pair dimension d with d + half."""
        half = self._spec.qk_rope_head_dim // 2
        if self._spec.rope_interleave:
            target[..., :half], target[..., half : 2 * half] = values[..., ::2], values[..., 1::2]
        else:
            target[..., : 2 * half] = values


def _stacked(like: Weight, matrices: Host) -> Weight:
    return replace(like, values=np.ascontiguousarray(matrices).reshape(-1, matrices.shape[2]))
