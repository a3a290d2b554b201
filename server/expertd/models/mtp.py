"""A multi-token prediction (MTP) head, which guesses the token after the next.

Its row for position i joins the model's last hidden state there with the embedding of token i + 1. That goes
through one more layer, and the model's own output matrix then gives logits for token i + 2.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from expertd.models.decoder import Decoder, sublayer_loader
from expertd.models.dense import DenseLoader
from expertd.models.families.family import MtpLayer, pre_norm_layer
from expertd.models.finder import Finder
from expertd.models.mixers.attention import GroupedAttention
from expertd.models.moe import Experts
from expertd.models.spec import ModelSpec
from expertd.models.state import PoolSizes, StepInputs
from expertd.models.sublayers.feed_forward import SparseBlock
from expertd.models.tensor_map import ModelTensors, find_sublayer
from expertd.runtime.errors import ExpertdError
from expertd.weights.tensor_index import TensorIndex
from expertd_kernels import Array

_ROOTS = "mtp.", "model.mtp."
_NORMS = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"


def stored_root(index: TensorIndex) -> str | None:
    """What the head's names start with, if the checkpoint has any sign of one."""
    modules = "fc", *_NORMS, "layers.0.input_layernorm"
    return next((root for root in _ROOTS if any(f"{root}{one}.weight" in index for one in modules)), None)


def find_mtp_tensors(spec: ModelSpec, layer: MtpLayer, index: TensorIndex) -> ModelTensors:
    if not set(layer.attention.batch_keys) <= set(spec.batch_keys):
        raise ExpertdError("the model has no attention layer whose block tables it could share")
    root, size = stored_root(index) or _ROOTS[0], spec.hidden_size
    outer = Finder(index, root, size)
    outer.add_projection("fc", outer.linear("fc", size, 2 * size))
    for norm in _NORMS:
        outer.add_norm(norm, norm)
    attention, moe = (
        find_sublayer(one, Finder(index, f"{root}layers.0.", size)) for one in pre_norm_layer(*layer)
    )
    assert moe.experts
    moe.experts = replace(moe.experts, needs_8_bits=True)
    return ModelTensors(outer.found, (attention, moe))


class MtpHead:
    """Its experts are the layer after the model's last. Its KV cache follows the model's block tables."""

    def __init__(self, decoder: Decoder, tensors: ModelTensors, dense: DenseLoader) -> None:
        self.decoder, self._kernels, spec = decoder, decoder.kernels, decoder.spec
        assert spec.mtp
        outer, attention, moe = (
            sublayer_loader(spec, dense, found, len(spec.experts))
            for found in (tensors.outer, *tensors.sublayers)
        )
        self._fc = outer.matrix("fc")
        self._embedding_norm, self._hidden_norm, self._norm = map(outer.norm, _NORMS)
        self._attention = GroupedAttention(spec.mtp.attention, attention)
        self._moe = SparseBlock(spec.mtp.moe, moe)
        (self.batch_key,) = spec.mtp.attention.batch_keys

    def new_state(self, pools: PoolSizes) -> Any:
        return self._attention.new_state(pools, self.decoder.format)

    def from_model(self, hidden: Array) -> Array:
        """Its input `[T, D]`, from the result of `Decoder.forward`."""
        assert self.decoder.norm
        return self._kernels.normalize(hidden, self.decoder.norm)

    def store(self, hidden: Array, step: StepInputs, state: Any) -> None:
        """Adds rows to its KV cache, which takes no experts. `step.tokens` are those that follow them."""
        self._attention.store(self._join(hidden, step.tokens), state, step)

    def forward(
        self, hidden: Array, step: StepInputs, state: Any, experts: Experts, rows: Sequence[int]
    ) -> Array:
        """As `store`, and gives the outputs of some `rows`: for `Decoder.unembed`, and as its next input."""
        x = self._join(hidden, step.tokens)
        self._attention(x, x, state, step, experts)
        x = x[self._kernels.upload(np.array(rows, np.int32))]
        finish = self._moe(x, x, None, step, experts)
        finish()
        return self._kernels.normalize(x, self._norm)

    def _join(self, hidden: Array, tokens: Array) -> Array:
        kernels, size = self._kernels, hidden.shape[1]
        both = kernels.zeros(len(hidden), 2 * size)
        both[:, :size] = kernels.normalize(self.decoder.embed(tokens), self._embedding_norm)
        both[:, size:] = kernels.normalize(hidden, self._hidden_norm)
        return kernels.linear(both, self._fc)
