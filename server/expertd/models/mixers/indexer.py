"""Qwen's sparse attention: a small indexer chooses the groups of tokens that each query attends to."""

from dataclasses import dataclass
from typing import NamedTuple

from expertd.models.finder import Finder
from expertd.models.rope import Rope
from expertd.models.state import BatchKey, PoolSizes, StateSizes, StepInputs
from expertd.models.sublayers.body import SublayerLoader
from expertd_kernels import BLOCK_TOKENS, Activation, Array, Batch, Convolution, Norm, Selection

_MODULE = "self_attn.indexer"


@dataclass(frozen=True)
class Indexer:
    """A group's key is the mean of its tokens' keys, rotated as the first of them."""

    heads: int
    head_dim: int
    group_tokens: int
    groups: int  # that a query sees, besides its own
    rope: Rope
    context: int

    @property
    def scratch(self) -> int:
        """A GPU sorts a score for each group, with int64 indices."""
        return 4 * self.heads * self.head_dim + 5 * self.context // self.group_tokens

    @property
    def batch_keys(self) -> list[BatchKey]:
        return [BatchKey(False, self.rope), BatchKey(False, self.rope._replace(lag=self.group_tokens - 1))]

    @property
    def state_sizes(self) -> StateSizes:
        key = 4 * self.head_dim
        return StateSizes(full=-(-key // self.group_tokens), recurrent=(self.group_tokens - 1) * key)

    def find(self, tensors: Finder) -> None:
        queries, dim = self.heads * self.head_dim, self.head_dim
        if tensors.has(f"{_MODULE}.q_proj.weight"):
            parts = [tensors.linear(f"{_MODULE}.q_proj", queries), tensors.linear(f"{_MODULE}.k_proj", dim)]
        else:
            parts = [tensors.linear(f"{_MODULE}.index_qk_proj", queries + dim)]
        tensors.add_projection("index", *parts, quantizable=False)
        tensors.add_norm("index_q_norm", f"{_MODULE}.q_layernorm", dim)
        tensors.add_norm("index_k_norm", f"{_MODULE}.k_layernorm", dim)
        tensors.add_constant("index_mean", self.group_tokens, dim, value=1 / self.group_tokens)


class IndexerState(NamedTuple):
    group_keys: Array  # paged
    last_keys: Array  # recurrent


class IndexerWeights:
    def __init__(self, spec: Indexer, load: SublayerLoader) -> None:
        self._kernels, self._spec, self._batches = load.kernels, spec, spec.batch_keys
        self._in, self._q_norm, self._k_norm = (
            load.matrix("index"),
            *map(load.norm, ("index_q_norm", "index_k_norm")),
        )
        self._mean: Convolution = Convolution(load.vector("index_mean"), activation=Activation.IDENTITY)

    def new_state(self, pools: PoolSizes) -> IndexerState:
        dim, tokens = self._spec.head_dim, self._spec.group_tokens
        return IndexerState(
            self._kernels.state(pools.blocks, BLOCK_TOKENS // tokens * dim),
            self._kernels.state(pools.slots, (tokens - 1) * dim),
        )

    def select(self, x: Array, norm: Norm | None, state: IndexerState, step: StepInputs) -> Selection:
        assert step.slots
        kernels, spec = self._kernels, self._spec
        batch, lagging = (step.batches[key] for key in self._batches)
        projected = kernels.linear(x, self._in, norm)
        queries = self._rotated(kernels.normalize(projected[:, : -spec.head_dim], self._q_norm), batch)
        means = kernels.convolve(projected[:, -spec.head_dim :], self._mean, state.last_keys, step.slots)
        keys = self._rotated(kernels.normalize(means, self._k_norm), lagging)
        return kernels.select(queries, keys, state.group_keys, batch, spec.group_tokens, spec.groups)

    def _rotated(self, x: Array, batch: Batch) -> Array:
        heads, half = x.reshape((len(x), -1, self._spec.head_dim)), batch.cos.shape[1]
        a, b, cos, sin = (
            heads[..., :half],
            heads[..., half : 2 * half],
            batch.cos[:, None],
            batch.sin[:, None],
        )
        heads[..., :half], heads[..., half : 2 * half] = a * cos - b * sin, b * cos + a * sin
        return heads.reshape(x.shape)
