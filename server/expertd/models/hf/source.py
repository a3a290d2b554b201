"""A language model that runs through transformers."""

import logging
from functools import cached_property
from pathlib import Path

from expertd.models.hf.expert_regions import CheckpointLayout, find_experts, implied_experts
from expertd.models.hf.meta_model import MetaModel
from expertd.models.hf.model import TransformersModel
from expertd.models.source import LoadedModel, ModelSource, Scratch, worker_scratch
from expertd.models.state import StateSizes
from expertd.weights.experts import ExpertLayer
from expertd_kernels import Kernels

log = logging.getLogger("expertd.router")
_UNLIMITED_CONTEXT = 1 << 17  # for a model whose config names none


class TransformersSource(ModelSource):
    """All but the experts is float32."""

    def __init__(self, folder: Path, *, has_weights: bool = True) -> None:
        super().__init__(folder, has_weights=has_weights)
        meta = self.meta = MetaModel(folder)
        self.vocab_size, self.end_tokens = meta.vocab_size, meta.end_tokens
        self.context = meta.largest("max_position_embeddings") or _UNLIMITED_CONTEXT

    @property
    def precision(self) -> str:
        return f"{self.checkpoint.precision if self.has_weights else self.meta.format}, through transformers"

    @cached_property
    def _layout(self) -> CheckpointLayout:
        if self.has_weights:
            return find_experts(self.meta, self.checkpoint)
        return CheckpointLayout([implied_experts(block, self.meta.format) for block in self.meta.blocks], [])

    def experts(self) -> list[ExpertLayer]:
        return self._layout.experts

    def dense_bytes(self) -> dict[str, int]:
        """A tied weight counts again if the checkpoint stores it again."""
        model, stored = self.meta.model, set(self._layout.dense)
        distinct = dict(model.named_parameters())
        experts = {f"{block.name}.{name}" for block in self.meta.blocks for name in block.tensors}
        return {
            name: 4 * parameter.numel()
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if name not in experts and (name in distinct or name in stored)
        }

    def state_sizes(self) -> StateSizes:
        """Every layer counts as full attention, which bounds the cache."""
        largest = self.meta.largest
        heads = largest("num_attention_heads") or 1
        head_dim = (
            max(map(largest, ("head_dim", "qk_head_dim", "v_head_dim"))) or largest("hidden_size") // heads
        )
        layers = largest("num_hidden_layers") or len(self.meta.blocks)
        return StateSizes(layers * 2 * (largest("num_key_value_heads") or heads) * head_dim * 4)

    def scratch(self, max_batch_tokens: int, max_sequences: int) -> Scratch:
        hidden_size = self.meta.largest("hidden_size")
        pairs = max_batch_tokens * (self.meta.largest("num_experts_per_tok") or 8)
        router = (24 * max_batch_tokens + 2 * pairs) * hidden_size + 2 * max_batch_tokens * self.vocab_size
        return Scratch(
            4 * router, worker_scratch([one.shape for one in self.meta.blocks], pairs, hidden_size)
        )

    def load(self, kernels: Kernels) -> LoadedModel:
        model = TransformersModel(self.meta, self.checkpoint, self._layout.dense, kernels)
        log.warning(
            "%s runs through transformers, which may be slower than the native backend", self.meta.model_type
        )
        return LoadedModel([], model)
