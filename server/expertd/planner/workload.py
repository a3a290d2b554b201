"""What a token costs a model in bytes and operations, from its source's list of tensors."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from expertd.models.source import TokenPath
from expertd.weights.experts import ExpertLayer
from expertd.weights.regions import StoredMatrix

PROMPT_TOKENS = 512


@dataclass(frozen=True)
class ModelWorkload:
    """Where layers differ, the figures are their means."""

    sublayers: int
    projection_bytes: int
    projection_flops: int
    head_bytes: int
    layers: int  # that have experts
    experts: int  # in all layers
    top_k: int
    expert_bytes: float
    expert_flops: float
    link_bytes: float  # of a row on its way to a worker, and of the sum that comes back
    prefill_steps: int = 1

    @property
    def step_tokens(self) -> int:
        return math.ceil(PROMPT_TOKENS / self.prefill_steps)

    @property
    def experts_used(self) -> float:
        """How many of a layer's experts a step of the prefill needs."""
        each_layer = self.experts / self.layers
        return each_layer * (1 - (1 - min(self.top_k / each_layer, 1)) ** self.step_tokens)

    @property
    def rows_per_expert(self) -> int:
        """In a step of the prefill."""
        return round(self.step_tokens * self.top_k / self.experts_used)


def workload_of(path: TokenPath, layers: Sequence[ExpertLayer], max_batch_tokens: int) -> ModelWorkload:
    sent = 2 if path.narrow_rows else 4
    return ModelWorkload(
        sublayers=path.sublayers,
        projection_bytes=bytes_of(path.projections),
        projection_flops=flops_of(path.projections),
        head_bytes=bytes_of(path.head),
        layers=len(layers),
        experts=sum(len(layer.experts) for layer in layers),
        top_k=path.top_k,
        expert_bytes=fmean(layer.experts[0].nbytes for layer in layers),
        expert_flops=fmean(flops_of(layer.experts[0]) for layer in layers),
        link_bytes=fmean(sent * layer.shape.hidden_size + 4 * layer.shape.output_size for layer in layers),
        prefill_steps=math.ceil(PROMPT_TOKENS / max_batch_tokens),
    )


def bytes_of(matrices: Iterable[StoredMatrix | None]) -> int:
    return sum(region.nbytes for matrix in matrices if matrix for region in matrix.regions)


def flops_of(matrices: Iterable[StoredMatrix | None]) -> int:
    """For one row: a multiplication and an addition for each weight."""
    return sum(2 * math.prod(matrix.shape) for matrix in matrices if matrix)
