"""A language model that runs through transformers."""

import logging
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from expertd.models.hf.cache_sizes import measure_cache
from expertd.models.hf.checkpoint_names import CheckpointNames
from expertd.models.hf.dense_layout import DenseLayout, find_dense, implied_dense
from expertd.models.hf.expert_regions import find_experts, implied_experts
from expertd.models.hf.loading import load_dense
from expertd.models.hf.meta_model import MetaModel
from expertd.models.hf.model import TransformersModel
from expertd.models.source import LoadedModel, ModelSource, Scratch, worker_scratch
from expertd.models.state import StateSizes
from expertd.weights.experts import ExpertLayer
from expertd.weights.tensor_index import ImpliedIndex, SafetensorsIndex
from expertd_kernels import Format, Kernels

log = logging.getLogger("expertd.router")
_UNLIMITED_CONTEXT = 1 << 17  # for a model whose config names none


class CheckpointLayout(NamedTuple):
    experts: list[ExpertLayer]
    dense: DenseLayout


class TransformersSource(ModelSource):
    """Experts, embeddings and linear modules stay as they are stored. All else is float32."""

    def __init__(self, folder: Path, *, has_weights: bool = True) -> None:
        super().__init__(folder, has_weights=has_weights)
        meta = self.meta = MetaModel(folder)
        self.vocab_size, self.end_tokens = meta.vocab_size, meta.end_tokens
        self.context = meta.largest("max_position_embeddings") or _UNLIMITED_CONTEXT

    @property
    def precision(self) -> str:
        if self.meta.quantization:
            return f"{self.meta.quantization.name}, through transformers"
        return f"{self.checkpoint.precision if self.has_weights else self.meta.format}, through transformers"

    @property
    def plain_format(self) -> Format:
        return self.meta.format

    @cached_property
    def _layout(self) -> CheckpointLayout:
        meta, names = self.meta, CheckpointNames(self.meta)
        if not self.has_weights:
            implied = ImpliedIndex(meta.format, meta.quantization)
            experts = [implied_experts(block, names, implied) for block in meta.blocks]
            return CheckpointLayout(experts, implied_dense(meta, names, implied))
        index = SafetensorsIndex(self.checkpoint, meta.quantization)
        origins = names.origins(index.names)
        experts = [find_experts(block, origins, index) for block in meta.blocks]
        return CheckpointLayout(experts, find_dense(meta, origins, index))

    def experts(self) -> list[ExpertLayer]:
        return self._layout.experts

    def dense_bytes(self) -> dict[str, int]:
        return self._layout.dense.nbytes(self.meta)

    @cached_property
    def _state_sizes(self) -> StateSizes:
        return measure_cache(MetaModel(self.path))

    def state_sizes(self) -> StateSizes:
        return self._state_sizes

    def scratch(self, max_batch_tokens: int, max_sequences: int) -> Scratch:
        hidden_size = self.meta.largest("hidden_size")
        pairs = max_batch_tokens * (self.meta.largest("num_experts_per_tok") or 8)
        router = (24 * max_batch_tokens + 2 * pairs) * hidden_size + 2 * max_batch_tokens * self.vocab_size
        return Scratch(
            4 * router, worker_scratch([one.shape for one in self.meta.blocks], pairs, hidden_size)
        )

    def load(self, kernels: Kernels) -> LoadedModel:
        load_dense(self.meta, self.checkpoint, self._layout.dense, kernels)
        model = TransformersModel(self.meta, self.state_sizes(), kernels)
        log.warning(
            "%s runs through transformers, which may be slower than the native backend", self.meta.model_type
        )
        return LoadedModel([], model)
