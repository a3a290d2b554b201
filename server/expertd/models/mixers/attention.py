"""Attention with grouped-query heads."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from expertd.models.finder import Finder
from expertd.models.mixers.indexer import Indexer, IndexerState, IndexerWeights
from expertd.models.mixers.mixer import Mixer, paged_sizes
from expertd.models.rope import Rope
from expertd.models.state import BatchKey, PoolSizes, StateSizes, StepInputs
from expertd.models.sublayers.body import BodySpec, SublayerBody, SublayerLoader
from expertd.weights.regions import StoredMatrix
from expertd_kernels import Activation, Array, Format, HeadNorms, KVCache, KVShape


@dataclass(frozen=True)
class Attention(BodySpec):
    heads: int
    kv: KVShape
    rope: Rope
    module: str = "self_attn"
    scale: float | None = None  # None: one over the root of the head size
    qkv_bias: bool = False
    out_bias: bool = False
    norms: Literal["head", "all"] | None = None  # of queries and keys
    value_norm: bool = False  # for each head, with no weights
    keys_as_values: bool = False  # whether one projection gives both
    gated: bool = False  # whether a gate for its output follows each head's query
    clip: float | None = None
    sinks: bool = False
    indexer: Indexer | None = None
    rope_interleave: bool = False  # whether the stored rows of a rotated pair are neighbours

    @property
    def scratch(self) -> int:
        return (7 if self.gated else 4) * self.heads * self.kv.head_dim + (
            self.indexer.scratch if self.indexer else 0
        )

    @property
    def batch_keys(self) -> list[BatchKey]:
        return [BatchKey(bool(self.kv.window), self.rope), *(self.indexer.batch_keys if self.indexer else ())]

    def state_sizes(self, format: Format) -> StateSizes:
        return paged_sizes(self.kv, format) + (self.indexer.state_sizes if self.indexer else StateSizes())

    def find(self, tensors: Finder) -> None:
        module, dim = self.module, self.kv.head_dim
        queries, keys = self.heads * dim, self.kv.kv_heads * dim
        sizes = {"q": 2 * queries if self.gated else queries, "k": keys} | (
            {} if self.keys_as_values else {"v": keys}
        )
        qkv = [
            tensors.linear(f"{module}.{name}_proj", size, bias=self.qkv_bias) for name, size in sizes.items()
        ]
        if self.rope_interleave:
            qkv[:2] = [half for matrix in qkv[:2] for half in _rotary_halves(matrix, dim)]
        tensors.add_projection("in", *qkv)
        out = tensors.linear(f"{module}.o_proj", tensors.hidden_size, queries, bias=self.out_bias)
        tensors.add_projection("out", out)
        if self.norms:
            tensors.add_norm("q_norm", f"{module}.q_norm", dim if self.norms == "head" else queries)
            tensors.add_norm("k_norm", f"{module}.k_norm", dim if self.norms == "head" else keys)
        if self.value_norm:
            tensors.add_constant("v_norm", dim)
        if self.sinks:
            tensors.add_vector("sinks", f"{module}.sinks", self.heads)
        if self.indexer:
            self.indexer.find(tensors)

    def load(self, load: SublayerLoader) -> SublayerBody:
        return GroupedAttention(self, load)


def _rotary_halves(matrix: StoredMatrix, head_dim: int) -> list[StoredMatrix]:
    """Each head's even rows and then its odd ones, since the kernels pair dimension d with d + half."""
    heads = range(0, matrix.shape[0], head_dim)
    return [matrix.rows(head + odd, head_dim // 2, every=2) for head in heads for odd in (0, 1)]


class _AttentionState(NamedTuple):
    cache: KVCache
    indexer: IndexerState | None


class GroupedAttention(Mixer):
    def __init__(self, spec: Attention, load: SublayerLoader) -> None:
        super().__init__(load)
        self._spec, self._batch = spec, spec.batch_keys[0]
        self._scale = spec.scale or spec.kv.head_dim**-0.5
        self._in, self._sinks = load.matrix("in"), load.optional_vector("sinks")
        self._indexer = IndexerWeights(spec.indexer, load) if spec.indexer else None
        self._queries, self._keys = spec.heads * spec.kv.head_dim, spec.kv.kv_heads * spec.kv.head_dim
        norms: HeadNorms = HeadNorms(
            load.optional_norm("q_norm"),
            load.optional_norm("k_norm"),
            load.norm("v_norm", offset=0) if spec.value_norm else None,
        )
        self._norms = norms if any(norms) else None

    def new_state(self, pools: PoolSizes, format: Format) -> _AttentionState:
        kv = self._spec.kv
        cache = self._kernels.kv_cache(kv, format, pools.window_blocks if kv.window else pools.blocks)
        return _AttentionState(cache, self._indexer.new_state(pools) if self._indexer else None)

    def mix(self, x: Array, state: _AttentionState, step: StepInputs) -> Array:
        kernels, spec = self._kernels, self._spec
        qkv, gates, selection = kernels.linear(x, self._in, self._norm), None, None
        if spec.gated:
            qkv, gates = self._without_gates(qkv)
        if spec.keys_as_values:
            qkv = self._with_values(qkv)
        norms = self._norms
        if norms and (spec.norms == "all" or spec.clip):  # `attend` can only normalise single heads, and last
            norms.apply(kernels, qkv, spec.kv)
            norms = None
        if spec.clip:
            qkv = qkv.clip(-spec.clip, spec.clip)
        if self._indexer and state.indexer:
            selection = self._indexer.select(x, self._norm, state.indexer, step)
        batch = step.batches[self._batch]
        y = kernels.attend(qkv, state.cache, batch, self._scale, self._sinks, selection, norms)
        return y if gates is None else y * gates

    def store(self, x: Array, state: _AttentionState, step: StepInputs) -> None:
        """Only adds the keys and values. Under a window of one token, attending costs next to nothing."""
        narrowed = state.cache._replace(shape=replace(self._spec.kv, window=1))
        self.mix(x, state._replace(cache=narrowed), step)

    def _without_gates(self, projected: Array) -> tuple[Array, Array]:
        tokens, size = len(projected), self._queries
        heads = projected[:, : 2 * size].reshape((tokens, self._spec.heads, 2, -1))
        qkv = self._kernels.zeros(tokens, projected.shape[1] - size)
        qkv[:, :size], qkv[:, size:] = heads[:, :, 0].reshape((tokens, size)), projected[:, 2 * size :]
        return qkv, self._kernels.activate(heads[:, :, 1].reshape((tokens, size)), Activation.SIGMOID)

    def _with_values(self, projected: Array) -> Array:
        qkv = self._kernels.zeros(len(projected), projected.shape[1] + self._keys)
        qkv[:, : -self._keys], qkv[:, -self._keys :] = projected, projected[:, -self._keys :]
        return qkv
