"""The bytes that a model needs, from its configuration alone."""

from dataclasses import dataclass

from expertd.models.experts import WAVE_BYTES, aligned
from expertd.models.spec import LayerSpec, ModelSpec
from expertd_kernels import BLOCK_TOKENS, ExpertShape, Format

MOST_RUNNING = 256


@dataclass(frozen=True)
class Needs:
    experts: int
    expert: int  # the largest one's slot
    worker_scratch: int
    dense: int = 0
    router_scratch: int = 0
    kv_block: int = 0  # over all layers
    context: int = 0


def needs_of(spec: ModelSpec, format: Format, step_tokens: int) -> Needs:
    """Scratch is a bound on the float32 arrays of the largest step, and on the copies made of them."""
    size, width, layers = format.storage.itemsize, spec.width, spec.layers

    def dense(layer: LayerSpec) -> int:
        attention = 2 * (layer.heads + layer.kv.kv_heads) * layer.kv.head_dim
        return (attention + 2) * width * size + layer.experts.experts * width * (size + 4)

    def slot(shape: ExpertShape) -> int:
        return (1 + shape.gated) * aligned(shape.inner * shape.width * size) + aligned(
            shape.out_width * shape.inner * size
        )

    def cached(layer: LayerSpec) -> int:  # the CPU pads a head to whole vectors
        return 2 * layer.kv.kv_heads * (layer.kv.head_dim + -layer.kv.head_dim % 16) * size

    expert = max(slot(layer.experts) for layer in layers)
    pairs = step_tokens * max(layer.top_k for layer in layers)
    logits = 3 * min(step_tokens, MOST_RUNNING) * spec.vocab_size
    return Needs(
        experts=sum(layer.experts.experts for layer in layers),
        expert=expert,
        worker_scratch=4 * pairs * (max(layer.experts.inner for layer in layers) + 3 * width) + WAVE_BYTES,
        dense=(2 - spec.tied_head) * spec.vocab_size * width * size + sum(map(dense, layers)),
        router_scratch=4 * ((12 * step_tokens + 2 * pairs) * width + logits),
        kv_block=BLOCK_TOKENS * sum(map(cached, layers)),
        context=spec.context,
    )
