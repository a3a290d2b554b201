"""The size of the KV cache, and the longest sequence that follows from it."""

from typing import NamedTuple

from expertd.errors import ExpertdError
from expertd.sizes import format_size
from expertd_kernels import BLOCK_TOKENS

_DEFAULT_BYTES = 4 << 30


class KVBudget(NamedTuple):
    blocks: int
    idle_limit: int  # see `Blocks`
    max_model_len: int


def plan_kv(
    block_bytes: int, context: int, free: int, kv_memory: int | None, max_model_len: int | None
) -> KVBudget:
    """The default is a quarter of free memory, up to 4 GiB, or what `max_model_len` needs if that is more."""
    if max_model_len and max_model_len > context:
        raise ExpertdError(f"--max-model-len is {max_model_len}, but the model's context is {context} tokens")
    needed = -(-(max_model_len or 1) // BLOCK_TOKENS) * block_bytes
    budget = max(min(_DEFAULT_BYTES, free // 4), min(needed, free)) if kv_memory is None else kv_memory
    if budget < needed:
        what = f"--max-model-len {max_model_len}" if max_model_len else f"one block of {BLOCK_TOKENS} tokens"
        source = "is free" if kv_memory is None else "was given with --kv-memory"
        raise ExpertdError(
            f"{what} needs {format_size(needed)} of KV cache, but only {format_size(budget)} {source}"
        )
    if budget > free:
        raise ExpertdError(f"--kv-memory is {format_size(budget)}, but only {format_size(free)} is free")
    blocks = budget // block_bytes
    # Memory that the user has set aside may all be filled with idle prefixes.
    idle_limit = blocks // 8 if kv_memory is None else blocks
    return KVBudget(blocks, idle_limit, max_model_len or min(context, blocks * BLOCK_TOKENS))
