"""The bytes that a model needs, from its configuration alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from expertd.models.families import Interleaved
from expertd.models.spec import LayerSpec, ModelSpec
from expertd.weights.experts import WAVE_BYTES, aligned
from expertd_kernels import BLOCK_TOKENS, ExpertShape, Format, integers

MAX_RUNNING = 256


@dataclass(frozen=True)
class Requirements:
    experts: int
    expert: int  # the largest one's slot
    worker_scratch: int
    dense: int = 0
    router_scratch: int = 0
    kv_block: int = 0  # over all layers
    context: int = 0


def worker_scratch(shapes: Sequence[ExpertShape], pairs: int, hidden_size: int) -> int:
    """The bytes that a language model's largest call takes, on either backend."""
    return 4 * pairs * (max(shape.intermediate_size for shape in shapes) + 3 * hidden_size) + WAVE_BYTES


def needs_of(spec: ModelSpec, format: Format, max_batch_tokens: int) -> Requirements:
    """Scratch is a bound on the float32 arrays of the largest step, and on the copies made of them."""
    size, hidden_size, layers = format.storage.itemsize, spec.hidden_size, spec.layers
    large = (
        integers.row_bytes(8, hidden_size) / hidden_size if spec.quantize else size
    )  # the bytes of one dense weight

    def dense(layer: LayerSpec) -> int:
        attention, unquantised = (
            2 * (layer.heads + layer.kv.kv_heads) * layer.kv.head_dim * hidden_size,
            2 * hidden_size,
        )
        if latent := spec.attention.latent:
            queries = layer.heads * (latent.qk_nope_head_dim + latent.qk_rope_head_dim)
            attention = (
                (hidden_size + queries) * latent.q_lora_rank if latent.q_lora_rank else hidden_size * queries
            )
            attention += hidden_size * (layer.kv.head_dim + layer.heads * latent.v_head_dim)
            unquantised += latent.kv_lora_rank * layer.heads * (latent.qk_nope_head_dim + latent.v_head_dim)
        gate = layer.experts.experts * hidden_size * (size + 4) if layer.experts else 0
        shared = 3 * layer.dense.intermediate_size * hidden_size if layer.dense else 0
        return round((attention + shared) * large) + unquantised * size + gate

    def matrix(rows: int, columns: int, *, biased: bool) -> int:
        bias, how = aligned(rows * size) * biased, spec.quantization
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
        return 2 * matrix(shape.intermediate_size, hidden_size, biased=biased) + matrix(
            hidden_size, shape.intermediate_size, biased=biased
        )

    def cached(layer: LayerSpec) -> int:  # the CPU pads a head to whole vectors
        return 2 * layer.kv.kv_heads * (layer.kv.head_dim + -layer.kv.head_dim % 16) * size

    expert = max(map(slot, spec.experts))
    pairs = max_batch_tokens * max(layer.top_k for layer in layers)
    heads = max(layer.heads * layer.kv.head_dim for layer in layers)
    widest = max(
        12 * hidden_size, 4 * heads, *(2 * layer.dense.intermediate_size for layer in layers if layer.dense)
    )
    logits = 3 * min(max_batch_tokens, MAX_RUNNING) * spec.vocab_size
    return Requirements(
        experts=sum(shape.experts for shape in spec.experts),
        expert=expert,
        worker_scratch=worker_scratch(spec.experts, pairs, hidden_size),
        dense=round((2 - spec.tied_head) * spec.vocab_size * hidden_size * large) + sum(map(dense, layers)),
        router_scratch=4 * (max_batch_tokens * widest + 2 * pairs * hidden_size + logits),
        kv_block=BLOCK_TOKENS * sum(map(cached, layers)),
        context=spec.context,
    )
