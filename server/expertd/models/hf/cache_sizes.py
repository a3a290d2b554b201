"""Measures what transformers caches for a model, by running two tokens through it with weights of zero.

No config says whether a family keeps latent or expanded keys, or which of its layers share or repeat a cache.
"""

import inspect
import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expertd.models.config_checks import naming_a_field
from expertd.models.hf.dense_layout import holdable_weights
from expertd.models.hf.meta_model import MetaModel
from expertd.models.hf.sequence_cache import CachedForward, SequenceCache, tensors_in
from expertd.models.hf.stored_weight import ZeroWeight
from expertd.models.state import StateSizes
from expertd.runtime.errors import ExpertdError
from expertd.weights.field_checks import in_one_line


@in_one_line()
def measure_cache(meta: MetaModel) -> StateSizes:
    """It uses the meta model up."""
    try:
        _fill_with_zeros(meta)
        forward, cache = CachedForward(meta.model, "cpu"), SequenceCache()
        forward([0], cache, 1)
        layers = [_LayerProbe(layer) for layer in cache.state.layers]
        before = _other_bytes(cache, layers)
        forward([0], cache, 1)
    except Exception as error:  # each family's code has its own ways to fail
        reason = f"cannot serve this {meta.model_type} model: transformers cannot run it: {error}"
        raise ExpertdError(naming_a_field(reason, meta.content)) from error
    growth = max(_other_bytes(cache, layers) - before, 0)
    return sum((layer.sizes() for layer in layers), StateSizes(full=growth, recurrent=before - growth))


class _LayerProbe:
    """Watches one layer of a cache. Compressed attention and indexers keep a vector for a group of tokens."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._group_sizes = layer, dict[str, int]()
        self._streams: dict[str, Tensor] = getattr(layer, "compressed_states", {})
        if self._streams:
            layer.update_compressed_states = partial(self._update, layer.update_compressed_states)

    @property
    def growing(self) -> list[Tensor]:
        return [*self._keys_and_values, *self._streams.values()]

    def sizes(self) -> StateSizes:
        sizes = StateSizes()
        for name, stream in self._streams.items():  # [1, groups, ...], with room for one that is incomplete
            group = math.prod(stream.shape[2:]) * stream.itemsize
            sizes += StateSizes(full=-(-group // self._group_sizes.get(name, 1)), recurrent=group)
        token = sum(one.nbytes // one.shape[-2] for one in self._keys_and_values if one.numel())
        if token and self._layer.is_sliding:
            return sizes + StateSizes(windowed=token, window=self._layer.sliding_window)
        return sizes + StateSizes(full=token)

    @property
    def _keys_and_values(self) -> list[Tensor]:
        return tensors_in([getattr(self._layer, name, None) for name in ("keys", "values")])

    def _update(self, update: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(update).bind(*args, **kwargs)
        call.apply_defaults()
        self._group_sizes[call.arguments["name"]] = call.arguments["group_size"]
        return update(*args, **kwargs)


def _other_bytes(cache: SequenceCache, layers: list[_LayerProbe]) -> int:
    return cache.nbytes - sum(tensor.nbytes for layer in layers for tensor in layer.growing)


def _fill_with_zeros(meta: MetaModel) -> None:
    model = meta.model
    for block in meta.blocks:
        block.module.dispatch = partial(_no_experts, block.shape.output_size)
        for name in block.tensors:
            setattr(block.module, name, torch.nn.Parameter(torch.zeros(()), requires_grad=False))
    for name in holdable_weights(meta):
        ZeroWeight(meta.dense_tensors[name].shape, "cpu").replace(model, name)
    tensors = dict(
        [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    )
    # NumPy leaves these pages untouched, so they take no memory.
    zeros = torch.from_numpy(np.zeros(max(tensor.numel() for tensor in tensors.values()), np.float32))
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            filled = zeros[: tensor.numel()].view(tensor.shape)
        else:  # it may be a divisor
            filled = torch.ones(tensor.shape, dtype=tensor.dtype)
        path, _, own = name.rpartition(".")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        setattr(model.get_submodule(path), own, torch.nn.Parameter(filled, False) if is_parameter else filled)


def _no_experts(
    output_size: int, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    return torch.zeros(math.prod(hidden_states.shape[:-1]), output_size)
