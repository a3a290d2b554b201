"""Qwen's per-layer n-gram embedding. Its table is the largest tensor of the model, and stays on disk."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from expertd.models.finder import Finder
from expertd.models.moe import Experts
from expertd.models.state import PoolSizes, StateSizes, StepInputs
from expertd.models.sublayers.body import BodySpec, SublayerBody, SublayerLoader
from expertd.runtime.errors import ExpertdError
from expertd_kernels import Activation, Array, Format, Host

_HASH = "ple.ple_embedding"


@dataclass(frozen=True)
class NgramEmbedding(BodySpec):
    size: int  # of the longest n-gram
    heads_per_ngram: int
    width: int  # of all heads' rows together
    streams: int
    hidden_size: int
    taps: int
    separator: int  # the token that no n-gram reaches across

    @property
    def heads(self) -> int:
        return (self.size - 1) * self.heads_per_ngram

    @property
    def slot_size(self) -> int:
        return (self.taps - 1) * self.size * self.streams * self.hidden_size

    @property
    def scratch(self) -> int:
        return 6 * self.streams * self.hidden_size

    def state_sizes(self, format: Format) -> StateSizes:
        return StateSizes(recurrent=4 * self.slot_size)

    def find(self, tensors: Finder) -> None:
        index, found, module = tensors.index, tensors.found, tensors.prefix + _HASH
        found.tables["table"] = shards = index.table(f"{module}.ngram_embedding", self.width // self.heads)
        found.integers = {
            "multipliers": index.integers(f"{module}.layer_multipliers", self.size),
            "sizes": index.integers(f"{module}.ngram_heads_vocab_sizes", self.heads),
            "offsets": index.integers(f"{module}.ngram_heads_offsets", self.heads),
        }
        rows = sum(shard.shape[0] for shard in shards)
        for offset, size in zip(found.integers["offsets"], found.integers["sizes"], strict=True):
            if not 0 <= offset < offset + size <= rows:
                raise ExpertdError(f"the heads of {module} reach beyond the {rows} rows of its table")
        channels = self.streams * self.hidden_size
        keys = tensors.linear("ple.key_proj", channels, self.width)
        tensors.add_projection(
            "keys_values", keys, tensors.linear("ple.value_proj", self.hidden_size, self.width)
        )
        for name in ("norm_key", "norm_query", "norm_conv"):
            tensors.add_group_norm(name, f"ple.{name}", self.streams, self.hidden_size)
        tensors.add_vector("convolution", "ple.conv1d.weight", channels, 1, self.taps)

    def load(self, load: SublayerLoader) -> SublayerBody:
        return _NgramBlock(self, load)


class _NgramTable:
    def __init__(self, spec: NgramEmbedding, load: SublayerLoader) -> None:
        self.width, self._spec, self._table = spec.width, spec, load.dense.table(load.found.tables["table"])
        numbers = (
            np.array(load.found.integers[key], np.int64) for key in ("multipliers", "sizes", "offsets")
        )
        self._multipliers, self._sizes, self._offsets = numbers

    def rows(self, tokens: Sequence[int], start: int, end: int) -> Host:
        spec, before = self._spec, self._spec.size - 1
        padding = [spec.separator] * max(before - start, 0)
        window = np.array([*padding, *tokens[max(start - before, 0) : end]], np.int64)
        hashed, cut, hashes = window[before:] * self._multipliers[0], np.zeros(end - start, np.bool_), []
        for back in range(1, spec.size):
            earlier = window[before - back : -back]
            cut |= earlier == spec.separator
            hashed = hashed ^ np.where(cut, spec.separator, earlier) * self._multipliers[back]
            hashes += [hashed] * spec.heads_per_ngram
        ids = np.stack(hashes, axis=1) % self._sizes + self._offsets
        return self._table.read(ids.ravel()).reshape(end - start, spec.width)


class _NgramBlock(SublayerBody):
    def __init__(self, spec: NgramEmbedding, load: SublayerLoader) -> None:
        self._kernels, self._spec, self.lookup = load.kernels, spec, _NgramTable(spec, load)
        self._keys_values = load.matrix("keys_values")
        self._key_norm, self._query_norm = load.group_norm("norm_key"), load.group_norm("norm_query")
        self._norm, self._convolution = (
            load.group_norm("norm_conv"),
            load.convolution("convolution", spec.size),
        )

    def new_state(self, pools: PoolSizes, format: Format) -> Array:
        return self._kernels.state(pools.slots, self._spec.slot_size)

    def __call__(self, x: Array, out: Array, state: Array, step: StepInputs, experts: Experts) -> None:
        assert step.slots
        kernels, size = self._kernels, self._spec.hidden_size
        projected = kernels.linear(step.lookups[self.lookup], self._keys_values)
        keys, values = self._key_norm(projected[:, :-size]), projected[:, -size:]
        match = (keys * self._query_norm(x)).reshape((len(x), -1, size)).sum(2) * size**-0.5
        sign = (match.clip(-1, 1) * 1e30).clip(-1, 1)
        gates = kernels.activate((match * sign).clip(1e-6, np.inf) ** 0.5 * sign, Activation.SIGMOID)
        gated = (gates[..., None] * values[:, None]).reshape(x.shape)
        kernels.add(
            out, gated + kernels.convolve(self._norm(gated), self._convolution, state, step.slots), 1.0
        )
