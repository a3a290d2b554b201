"""Paged attention with grouped-query heads. One kernel serves decode and prefills of any lengths together.

The cache is `[blocks, BLOCK_TOKENS, 2, kv_heads, head_dim]`. A tile's queries are those of one sequence
and one key-value head, counted token by token, so the heads of a group share each read of the cache.
A latent cache has one half instead of two. Its keys are read in two parts, of which the second is the value.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.interface import BLOCK_TOKENS, Batch, HeadNorms, KVCache, Selection
from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.device import dot
from expertd_kernels.triton.norms import norm_arguments
from expertd_kernels.triton.tiles import attention_tile

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
_VARYING = ["sequences", "longest"]


@triton.jit
def sequence_of(
    index: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    SPARE: tl.constexpr,
) -> tl.tensor:
    """The last s for which `starts[s] * GROUP // TILE + s * SPARE` is at most `index`."""
    low, high = index * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) * GROUP // TILE + middle * SPARE <= index
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def _normalized(
    x: tl.tensor,
    partner: tl.tensor,
    chosen: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Applies a norm to the `chosen` heads, and to the partners that their dimensions are rotated with."""
    dims = tl.arange(0, x.shape[1])[None, :]
    factor = tl.rsqrt(tl.where(chosen, tl.sum(x * x, 1, keep_dims=True) / DIM + eps, 1.0))
    own = tl.load(gain + dims, dims < DIM, other=0.0)
    other = tl.load(gain + dims + tl.where(dims < HALF, HALF, -HALF), dims < 2 * HALF, other=0.0)
    return tl.where(chosen, x * (factor * own), x), tl.where(chosen, partner * (factor * other), partner)


@triton.jit(do_not_specialize=_VARYING)
def rotate_and_store(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_gain: tl.tensor,
    query_eps: tl.tensor,
    key_gain: tl.tensor,
    key_eps: tl.tensor,
    value_gain: tl.tensor,
    value_eps: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    blocks: tl.tensor,
    sequences: tl.tensor,
    longest: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HALVES: tl.constexpr,
    PADDED: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
) -> None:
    """Takes some of one token's heads: queries go to `queries`, keys and values to the cache."""
    sequence = sequence_of(tl.program_id(0), starts, sequences, 1, 1, 0)
    token = tl.program_id(0).to(tl.int64)
    heads, dims = (
        (tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE))[:, None],
        tl.arange(0, PADDED)[None, :],
    )
    query_heads = KV_HEADS * GROUP
    real = (heads < query_heads + HALVES * KV_HEADS) & (dims < DIM)
    turned = (heads < query_heads + KV_HEADS) & (dims < 2 * HALF)

    at = qkv + (token * (query_heads + HALVES * KV_HEADS) + heads) * DIM + dims
    x, partner = (
        tl.load(at, real, other=0.0),
        tl.load(at + tl.where(dims < HALF, HALF, -HALF), turned, other=0.0),
    )
    part = tl.where(heads < query_heads, 0, (heads - query_heads) // KV_HEADS + 1)
    if query_gain is not None:
        x, partner = _normalized(x, partner, part == 0, query_gain, query_eps, DIM, HALF)
    if key_gain is not None:
        x, partner = _normalized(x, partner, part == 1, key_gain, key_eps, DIM, HALF)
    if value_gain is not None:
        x, partner = _normalized(x, partner, part == 2, value_gain, value_eps, DIM, HALF)
    angle = token * HALF + dims % HALF
    x = tl.where(
        turned, x * tl.load(cos + angle) + tl.where(dims < HALF, -partner, partner) * tl.load(sin + angle), x
    )
    if cache.dtype.element_ty == tl.float16:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    x = x.to(cache.dtype.element_ty)
    tl.store(queries + (token * query_heads + heads) * DIM + dims, x, real & (heads < query_heads))

    position = tl.load(lengths + sequence) - (tl.load(starts + sequence + 1) - token)
    block = tl.load(blocks + sequence * longest + position // _BLOCK_TOKENS).to(tl.int64)
    cell = (block * _BLOCK_TOKENS + position % _BLOCK_TOKENS) * HALVES * KV_HEADS
    tl.store(cache + (cell + heads - query_heads) * DIM + dims, x, real & (heads >= query_heads))


@triton.jit(do_not_specialize=[*_VARYING, "window"])
def attend_tiles(
    queries: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    cache: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    blocks: tl.tensor,
    sequences: tl.tensor,
    longest: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HALVES: tl.constexpr,
    PADDED: tl.constexpr,
    LEADING: tl.constexpr,
    LEADING_PADDED: tl.constexpr,
    GROUP_TOKENS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """An online softmax over one split of the keys. Each sequence has one spare tile, for its ragged end.

    `LEADING` counts the dimensions of a latent key that are not its value.
    """
    VALUES: tl.constexpr = DIM - LEADING
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    sequence = sequence_of(tile, starts, sequences, GROUP, QUERIES, 1)
    start, length = tl.load(starts + sequence), tl.load(lengths + sequence)
    count = tl.load(starts + sequence + 1) - start
    first = (tile - (start * GROUP // QUERIES + sequence)) * QUERIES
    if first >= count * GROUP:
        return
    numbers, dims = first + tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    real = numbers < count * GROUP
    numbers = tl.minimum(numbers, count * GROUP - 1)
    rows = ((start + numbers // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + numbers % GROUP
    own = length - count + numbers // GROUP
    q = tl.load(queries + rows[:, None] * DIM + LEADING + dims, dims < VALUES, other=0.0)
    if LEADING > 0:
        leading = tl.arange(0, LEADING_PADDED)[None, :]
        leading_q = tl.load(queries + rows[:, None] * DIM + leading, leading < LEADING, other=0.0)

    oldest, end = tl.maximum(tl.min(own) - window + 1, 0), tl.max(own) + 1
    span = tl.cdiv(end - oldest, SPLITS * KEYS) * KEYS
    begin = oldest + split * span
    end = tl.minimum(end, begin + span)
    peak, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:  # the first split starts with it
        peak = tl.where(split == 0, tl.load(sinks + kv_head * GROUP + numbers % GROUP), peak)
        total = tl.where(split == 0, 1.0, total)
    y = tl.zeros((QUERIES, PADDED), tl.float32)
    for position in range(begin, end, KEYS):
        positions = position + tl.arange(0, KEYS)
        stored = positions < end  # beyond it lies what another request left, perhaps NaN
        block = tl.load(blocks + sequence * longest + positions // _BLOCK_TOKENS, stored, other=0).to(
            tl.int64
        )
        keys = (
            cache
            + ((block * _BLOCK_TOKENS + positions % _BLOCK_TOKENS) * HALVES * KV_HEADS + kv_head)[:, None]
            * DIM
        )
        k = tl.load(keys + LEADING + dims, stored[:, None] & (dims < VALUES), other=0.0)
        v = k
        if HALVES == 2:
            v = tl.load(keys + KV_HEADS * DIM + dims, stored[:, None] & (dims < DIM), other=0.0)
        scores = dot(q, tl.trans(k), tl.zeros((QUERIES, KEYS), tl.float32))
        if LEADING > 0:
            leading_k = tl.load(keys + leading, stored[:, None] & (leading < LEADING), other=0.0)
            scores = dot(leading_q, tl.trans(leading_k), scores)
        age = own[:, None] - positions[None, :]
        seen = (age >= 0) & (age < window)
        if visible is not None:
            marks = (start + numbers // GROUP).to(tl.int64) * longest * (_BLOCK_TOKENS // GROUP_TOKENS)
            seen &= tl.load(visible + marks[:, None] + positions[None, :] // GROUP_TOKENS, seen, other=0) != 0
        scores = tl.where(seen, scores * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, total = higher, total * fading + tl.sum(weights, 1)
        y = dot(weights.to(v.dtype), v, y * fading[:, None])

    total = tl.where(total == 0, 1.0, total)  # a split that this query sees nothing of
    tl.store(
        out + (rows[:, None] * SPLITS + split) * VALUES + dims,
        y / total[:, None],
        real[:, None] & (dims < VALUES),
    )
    if SPLITS > 1:
        tl.store(log_totals + rows * SPLITS + split, peak + tl.log(total), real)


@triton.jit
def merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    splits = row * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + splits)
    weights = tl.exp(logs - tl.max(logs))
    y = tl.load(parts + splits[:, None] * DIM + dims[None, :], dims[None, :] < DIM, other=0.0)
    tl.store(out + row * DIM + dims, tl.sum(y * weights[:, None], 0) / tl.sum(weights), dims < DIM)


def _padded(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


def paging_of(batch: Batch[Tensor]) -> tuple[Tensor | int, ...]:
    """The kernels' arguments from `starts` to `longest`."""
    indices = (gpu.packed(part, torch.int32) for part in (batch.starts, batch.lengths, batch.blocks))
    return *indices, *batch.blocks.shape


def attend(
    qkv: Tensor,
    cache: KVCache[Tensor],
    batch: Batch[Tensor],
    scale: float,
    sinks: Tensor | None = None,
    selection: Selection[Tensor] | None = None,
    norms: HeadNorms[Tensor] | None = None,
) -> Tensor:
    kv_heads, dim, halves = cache.shape.kv_heads, cache.shape.head_dim, cache.blocks.shape[2]
    tokens, (sequences, longest) = len(qkv), batch.blocks.shape
    group, rest = divmod(qkv.shape[1] - halves * kv_heads * dim, kv_heads * dim)
    if group < 1 or rest or len(batch.cos) != tokens or not 2 <= 2 * batch.cos.shape[1] <= dim:
        raise ValueError(f"qkv {tuple(qkv.shape)} and its angles do not fit {cache.shape}")
    visible, group_tokens = selection or (None, 1)
    if visible is not None and visible.shape != (tokens, longest * BLOCK_TOKENS // group_tokens):
        raise ValueError("the selection was made for another batch")
    heads, values = kv_heads * group, cache.shape.latent_dim or dim
    paging = cache.blocks, *paging_of(batch), kv_heads, group, dim, halves

    queries = cache.blocks.new_empty(tokens, heads, dim)
    inputs = (gpu.packed(part, torch.float32) for part in (qkv, batch.cos, batch.sin))
    grid = tokens, triton.cdiv(heads + halves * kv_heads, 8)
    gains = (value for norm in norms or (None,) * 3 for value in norm_arguments(norm, dim))
    gpu.launch(rotate_and_store, grid, *inputs, *gains, queries, *paging, _padded(dim), batch.cos.shape[1], 8)

    padded = _padded(values)
    tile = attention_tile(tokens, sequences, longest * BLOCK_TOKENS, padded * queries.element_size())
    out = parts = log_totals = qkv.new_empty((tokens, heads * values), dtype=torch.float32)
    if tile.splits > 1:
        parts = out.new_empty(tokens, heads, tile.splits, values)
        log_totals = out.new_empty(tokens, heads, tile.splits)
    tiles, window = tokens * group // tile.queries + sequences, min(cache.shape.window or 2**30, 2**30)
    sizes = padded, dim - values, _padded(dim - values), group_tokens
    gpu.launch(
        attend_tiles,
        (tiles, kv_heads, tile.splits),
        queries,
        *(parts, log_totals, sinks, visible, float(scale), window, *paging, *sizes, *tile),
        num_stages=2 if padded <= 256 else 1,
        num_warps=4 if padded <= 256 else 8,
    )
    if tile.splits > 1:
        gpu.launch(merge_splits, (tokens * heads,), parts, log_totals, out, values, padded, tile.splits)
    return out
