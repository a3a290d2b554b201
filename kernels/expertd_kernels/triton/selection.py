"""The indexer of sparse attention: chooses the groups of tokens that each query may see."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.interface import BLOCK_TOKENS, Batch, Selection
from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.attention import paging_of, sequence_of

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
_GROUPS = 64  # of one program


@triton.jit
def _locate(
    starts: tl.tensor, lengths: tl.tensor, blocks: tl.tensor, sequences: tl.tensor, longest: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The blocks of this program's token, and the length of its sequence up to it."""
    sequence = sequence_of(tl.program_id(0), starts, sequences, 1, 1, 0)
    after = tl.load(starts + sequence + 1) - 1 - tl.program_id(0)
    return blocks + sequence * longest, tl.load(lengths + sequence) - after


@triton.jit(do_not_specialize=["sequences", "longest"])
def store_group_keys(
    keys: tl.tensor,
    cache: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    blocks: tl.tensor,
    sequences: tl.tensor,
    longest: tl.tensor,
    GROUP_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    table, length = _locate(starts, lengths, blocks, sequences, longest)
    if length % GROUP_TOKENS == 0:
        block, dims = tl.load(table + (length - 1) // _BLOCK_TOKENS).to(tl.int64), tl.arange(0, PADDED)
        cell = (block * _BLOCK_TOKENS + (length - 1) % _BLOCK_TOKENS) // GROUP_TOKENS
        tl.store(
            cache + cell * DIM + dims, tl.load(keys + tl.program_id(0) * DIM + dims, dims < DIM), dims < DIM
        )


@triton.jit(do_not_specialize=["sequences", "longest"])
def score_groups(
    queries: tl.tensor,
    scores: tl.tensor,
    cache: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    blocks: tl.tensor,
    sequences: tl.tensor,
    longest: tl.tensor,
    GROUP_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """A token's unfinished group scores infinity, and those after it -1."""
    table, length = _locate(starts, lengths, blocks, sequences, longest)
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    positions, width = groups * GROUP_TOKENS, longest * (_BLOCK_TOKENS // GROUP_TOKENS)
    whole = positions + GROUP_TOKENS <= length
    block = tl.load(table + positions // _BLOCK_TOKENS, whole, other=0).to(tl.int64)
    cells = (block * _BLOCK_TOKENS + positions % _BLOCK_TOKENS) // GROUP_TOKENS
    keys = tl.load(cache + cells[:, None] * DIM + dims, whole[:, None] & (dims < DIM), other=0.0)
    total = tl.zeros((GROUPS,), tl.float32)
    for head in range(HEADS):
        query = tl.load(queries + (token * HEADS + head) * DIM + dims, dims < DIM, other=0.0)
        total += tl.maximum(tl.sum(keys * query, 1), 0.0)
    total = tl.where(whole, total, tl.where(positions < length, float("inf"), -1.0))
    tl.store(scores + token * width + groups, total, groups < width)


def select(
    queries: Tensor, keys: Tensor, cache: Tensor, batch: Batch[Tensor], group_tokens: int, count: int
) -> Selection[Tensor]:
    (tokens, dim), in_block = keys.shape, BLOCK_TOKENS // group_tokens
    if BLOCK_TOKENS % group_tokens or cache.shape[1] != in_block * dim or queries.shape[1] % dim:
        raise ValueError(f"the cache and the queries do not fit keys of {dim} for groups of {group_tokens}")
    queries, keys = gpu.packed(queries, torch.float32), gpu.packed(keys, torch.float32)
    where = cache, *paging_of(batch), group_tokens, dim, triton.next_power_of_2(dim)
    gpu.launch(store_group_keys, (tokens,), keys, *where)
    scores = keys.new_empty(tokens, batch.blocks.shape[1] * in_block)
    grid = tokens, triton.cdiv(scores.shape[1], _GROUPS)
    gpu.launch(score_groups, grid, queries, scores, *where, queries.shape[1] // dim, _GROUPS)
    best, groups = (part[:, : count + 1] for part in scores.sort(dim=1, descending=True, stable=True))
    chosen = best >= 0
    chosen[:, count:] &= best[:, :1].isinf()  # there is one more only beside an unfinished group
    return Selection(torch.zeros_like(scores, dtype=torch.bool).scatter_(1, groups, chosen), group_tokens)
