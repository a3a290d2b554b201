"""transformers' model with its dense weights loaded, and its experts on the workers."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from expertd.models.hf import transformers_private
from expertd.models.hf.meta_model import MetaModel
from expertd.models.hf.sequence_cache import CachedForward, SequenceCache
from expertd.models.moe import Experts
from expertd.models.state import StateSizes
from expertd_kernels import Array, Kernels

# Is told which of a pass's calls to experts this is, and the experts `ids[T, k]` that its next rows chose,
# heaviest first. A looped layer makes several calls.
RouteHook: TypeAlias = Callable[[int, Array], None]


class TransformersModel:
    def __init__(self, meta: MetaModel, state_sizes: StateSizes, kernels: Kernels) -> None:
        """It takes the meta model's modules over, once their dense weights are loaded."""
        self.module, self.state_sizes, self.kernels = meta.model, state_sizes, kernels
        for layer, block in enumerate(meta.blocks):
            block.module.dispatch = partial(self._dispatch, layer, block.module)
        self._forward = CachedForward(self.module, kernels.device)
        # Given several tokens, transformers' Mamba 1 scan starts from zero, whatever the cache holds.
        self._resumes_singly = any(hasattr(module, "dt_proj") for module in self.module.modules())

    @torch.no_grad()
    def forward(
        self,
        tokens: Sequence[int],
        cache: SequenceCache,
        rows: int,
        experts: Experts,
        record: RouteHook | None = None,
    ) -> Array:
        """Adds the tokens to `cache`, and gives the logits of the last `rows` of them, at least one.

        If it raises, `cache` is half updated and of no more use.
        """
        self._experts, self._record = experts, record  # for `_dispatch`, which transformers calls
        rows = max(rows, 1)
        if cache.length and self._resumes_singly:
            each = (self._logits([token], cache, 1) for token in tokens)
            return self._array(torch.cat(list(deque(each, maxlen=rows))))
        return self._array(self._logits(tokens, cache, rows))

    def _logits(self, tokens: Sequence[int], cache: SequenceCache, rows: int) -> Tensor:
        self._calls = itertools.count()
        return self._forward(tokens, cache, rows)

    def _dispatch(
        self, layer: int, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        """The parameters are named as in transformers' experts interface."""
        x, ids, weights = hidden_states.reshape(-1, hidden_states.shape[-1]), top_k_index, top_k_weights
        ids, weights = ids.reshape(len(x), -1), weights.reshape(len(x), -1)
        if self._record:  # some gates leave their choices unsorted
            order = weights.argsort(dim=1, descending=True, stable=True)
            self._record(next(self._calls), self._array(ids.gather(1, order)))
        if not module.has_post_expert_norm:
            return self._call(layer, x, ids, weights)
        # The norm comes before the sum, so each pair goes as a row of its own.
        pairs = ids.reshape(-1, 1)
        y = self._call(layer, x.repeat_interleave(ids.shape[1], dim=0), pairs, torch.ones_like(pairs))
        normed = transformers_private.apply_post_expert_norm(module, y, pairs[:, 0])
        return (normed.view(*ids.shape, -1) * weights[..., None]).sum(1)

    def _call(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        arrays = map(self._array, (x.float(), ids.int(), weights.float()))
        return torch.as_tensor(self._experts.submit(layer, *arrays).result())

    def _array(self, tensor: Tensor) -> Array:
        return self.kernels.concatenate([tensor.contiguous()])
