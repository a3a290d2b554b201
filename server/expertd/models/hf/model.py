"""transformers' model with its dense weights loaded, and its experts on the workers."""

import contextlib
import inspect
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from expertd.models.hf import transformers_private
from expertd.models.hf.meta_model import MetaModel
from expertd.models.moe import Experts
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from expertd_kernels import Array, Kernels

# Is told a layer, and the experts `ids[T, k]` that its next rows chose, heaviest first.
RouteHook: TypeAlias = Callable[[int, Array], None]


class SequenceCache:
    """What the model keeps of one sequence's first `length` tokens."""

    def __init__(self) -> None:
        self.length = 0
        self.state: Any = None  # the model makes its own kind


class TransformersModel:
    def __init__(
        self, meta: MetaModel, checkpoint: Checkpoint, dense: Sequence[str], kernels: Kernels
    ) -> None:
        """It takes the meta model's modules over. `dense` names the tensors to load."""
        self.module, self.kernels = meta.model, kernels
        for layer, block in enumerate(meta.blocks):
            block.module.dispatch = partial(self._dispatch, layer, block.module)
            for name in block.tensors:  # no longer a parameter, so nothing loads or allocates it
                placeholder = getattr(block.module, name).data
                delattr(block.module, name)
                setattr(block.module, name, placeholder)
        _load(self.module, checkpoint, set(dense), kernels.device)
        parameters = inspect.signature(self.module.forward).parameters
        self._picks_rows = "logits_to_keep" in parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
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
        device = self.kernels.device
        output = self.module(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.arange(cache.length, cache.length + len(tokens), device=device)[None],
            use_cache=True,
            output_router_logits=False,
            **{self._cache_name: cache.state},
            **({"logits_to_keep": rows} if self._picks_rows else {}),
        )
        cache.state = getattr(output, self._cache_name, None)
        cache.length += len(tokens)
        if cache.state is None:
            raise ExpertdError("transformers keeps no cache for this model")
        logits: Tensor = output.logits[0, -rows:]
        return logits.float()

    def _dispatch(
        self, layer: int, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        """The parameters are named as in transformers' experts interface."""
        x, ids, weights = hidden_states.reshape(-1, hidden_states.shape[-1]), top_k_index, top_k_weights
        ids, weights = ids.reshape(len(x), -1), weights.reshape(len(x), -1)
        if self._record:  # some gates leave their choices unsorted
            order = weights.argsort(dim=1, descending=True, stable=True)
            self._record(layer, self._array(ids.gather(1, order)))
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


def _load(model: Any, checkpoint: Checkpoint, names: set[str], device: str) -> None:
    """The second half of `from_pretrained`, which offers no way to leave parameters out."""
    settings = LoadStateDictConfig(
        device_map={"": torch.device(device)},
        dtype=torch.float32,
        weight_mapping=get_model_conversion_mapping(model),
    )
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safe_open(s.path, "pt", backend="pread")) for s in checkpoint.shards]
        stored = {name: file.get_slice(name) for file in files for name in names.intersection(file.keys())}
        report, _ = convert_and_load_state_dict_in_model(model, stored, settings)
    for name, found, expected in sorted(report.mismatched_keys):
        raise ExpertdError(f"{name} has shape {list(found)}, but config.json implies {list(expected)}")
    for name in sorted(report.conversion_errors):
        raise ExpertdError(f"the tensors for {name} do not fit config.json")
    for name in transformers_private.finalize_loading(model, settings, report):
        raise ExpertdError(f"the checkpoint in {checkpoint.path} has no tensor for {name}")
