"""The bytes that a model needs, from its source's list of tensors."""

from dataclasses import dataclass

from expertd.models.source import ModelSource
from expertd.planner.slots import ExpertSizes
from expertd.weights.quantized_cache import quantized_sizes
from expertd_kernels import BLOCK_TOKENS

MAX_RUNNING = 256  # sequences in a step


@dataclass(frozen=True)
class Requirements:
    experts: ExpertSizes
    worker_scratch: int
    dense: int = 0
    router_scratch: int = 0
    kv_block: int = 0  # over all layers
    context: int = 0

    def kv_bytes(self, tokens: int) -> int:
        return -(-tokens // BLOCK_TOKENS) * self.kv_block


def requirements_of(source: ModelSource, max_batch_tokens: int) -> Requirements:
    layers = source.experts()
    scratch = source.scratch(max_batch_tokens, MAX_RUNNING)
    return Requirements(
        experts=ExpertSizes.of(
            quantized_sizes(layers, source.expert_format) if source.expert_format else layers
        ),
        worker_scratch=scratch.worker,
        dense=sum(source.dense_bytes().values()),
        router_scratch=scratch.router,
        kv_block=BLOCK_TOKENS * source.kv_bytes(),
        context=source.context,
    )
