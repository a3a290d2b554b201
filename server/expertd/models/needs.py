"""The bytes that a model needs, from its configuration alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from expertd.models.experts import WAVE_BYTES, aligned
from expertd.models.families import Interleaved
from expertd.models.spec import LayerSpec, ModelSpec
from expertd_kernels import BLOCK_TOKENS, ExpertShape, Format, integers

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


def worker_scratch(shapes: Sequence[ExpertShape], pairs: int, width: int) -> int:
    """The bytes that a language model's largest call takes, on either backend."""
    return 4 * pairs * (max(shape.inner for shape in shapes) + 3 * width) + WAVE_BYTES


def needs_of(spec: ModelSpec, format: Format, step_tokens: int) -> Needs:
    """Scratch is a bound on the float32 arrays of the largest step, and on the copies made of them."""
    size, width, layers = format.storage.itemsize, spec.width, spec.layers
    large = integers.row_bytes(8, width) / width if spec.quantize else size  # the bytes of one dense weight

    def dense(layer: LayerSpec) -> int:
        attention, unquantised = 2 * (layer.heads + layer.kv.kv_heads) * layer.kv.head_dim * width, 2 * width
        if latent := spec.attention.latent:
            queries = layer.heads * (latent.plain + latent.rotated)
            attention = (width + queries) * latent.query_rank if latent.query_rank else width * queries
            attention += width * (layer.kv.head_dim + layer.heads * latent.value)
            unquantised += latent.rank * layer.heads * (latent.plain + latent.value)
        gate = layer.experts.experts * width * (size + 4) if layer.experts else 0
        shared = 3 * layer.dense.inner * width if layer.dense else 0
        return round((attention + shared) * large) + unquantised * size + gate

    def matrix(rows: int, columns: int, *, biased: bool) -> int:
        bias, how = aligned(rows * size) * biased, spec.quantisation
        if spec.quantize:
            return (
                aligned(rows * integers.row_bytes(spec.quantize.bits, columns)) + aligned(4 * rows) * biased
            )
        if not how:
            return aligned(rows * columns * size) + bias
        scales = math.prod(how.grid(rows, columns)) * (1 if how.format is Format.MXFP4 else 4)
        return aligned(rows * columns // how.format.packing) + aligned(scales) + bias

    def slot(shape: ExpertShape) -> int:
        biased = isinstance(spec.family.experts[0], Interleaved)
        return 2 * matrix(shape.inner, width, biased=biased) + matrix(width, shape.inner, biased=biased)

    def cached(layer: LayerSpec) -> int:  # the CPU pads a head to whole vectors
        return 2 * layer.kv.kv_heads * (layer.kv.head_dim + -layer.kv.head_dim % 16) * size

    expert = max(map(slot, spec.experts))
    pairs = step_tokens * max(layer.top_k for layer in layers)
    heads = max(layer.heads * layer.kv.head_dim for layer in layers)
    widest = max(12 * width, 4 * heads, *(2 * layer.dense.inner for layer in layers if layer.dense))
    logits = 3 * min(step_tokens, MOST_RUNNING) * spec.vocab_size
    return Needs(
        experts=sum(shape.experts for shape in spec.experts),
        expert=expert,
        worker_scratch=worker_scratch(spec.experts, pairs, width),
        dense=round((2 - spec.tied_head) * spec.vocab_size * width * large) + sum(map(dense, layers)),
        router_scratch=4 * (step_tokens * widest + 2 * pairs * width + logits),
        kv_block=BLOCK_TOKENS * sum(map(cached, layers)),
        context=spec.context,
    )
