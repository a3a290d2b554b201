"""The bytes that a model needs, from its source's list of tensors."""

from dataclasses import dataclass, field

from expertd.models.source import ModelSource
from expertd.planner.kv_cache import MAX_RUNNING, CacheSizes
from expertd.planner.slots import ExpertSizes
from expertd.weights.experts import ExpertLayer
from expertd.weights.quantized_cache import quantized_sizes


@dataclass(frozen=True)
class Requirements:
    experts: ExpertSizes
    worker_scratch: int
    dense: int = 0
    router_scratch: int = 0
    kv: CacheSizes = field(default_factory=CacheSizes)
    graph_scratch: int = 0  # the pool of a GPU router's CUDA graphs, which no other step can use

    @property
    def max_batch_tokens(self) -> int:
        return self.kv.max_batch_tokens


def served_experts(source: ModelSource) -> list[ExpertLayer]:
    """They have the formats and sizes in which workers hold them."""
    layers = source.experts()
    return quantized_sizes(layers, source.expert_format) if source.expert_format else layers


def requirements_of(source: ModelSource, max_batch_tokens: int) -> Requirements:
    scratch = source.scratch(max_batch_tokens, MAX_RUNNING)
    decode_scratch = source.scratch(min(max_batch_tokens, MAX_RUNNING), MAX_RUNNING)
    return Requirements(
        experts=ExpertSizes.of(served_experts(source)),
        worker_scratch=scratch.worker,
        dense=sum(source.dense_bytes().values()),
        router_scratch=scratch.router,
        kv=CacheSizes(source.state_sizes(), source.context, max_batch_tokens),
        graph_scratch=decode_scratch.router if source.context else 0,
    )
