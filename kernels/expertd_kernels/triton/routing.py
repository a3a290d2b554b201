"""From a gate's scores to each worker's share, and from their replies back to tokens."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.interface import DeviceShare, Norm, Owners, Scoring, Share, WeightedShare
from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.norms import norm_arguments, normalize_row
from expertd_kernels.weights import Host

_BLOCK = 512
_WIDEST_FOR_A_WARP = 2048  # a row is normalised in registers


@triton.jit
def _ranks(values: tl.tensor, SIZE: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Each one's place among the best COUNT of the first SIZE, or else COUNT. Ties go to the lowest."""
    indices = tl.arange(0, values.shape[0])
    rank = tl.full(values.shape, COUNT, tl.int32)
    for place in range(COUNT):
        left = (rank == COUNT) & (indices < SIZE)
        best = tl.max(tl.where(left, values, -float("inf")))
        rank = tl.where(indices == tl.min(tl.where(left & (values == best), indices, SIZE)), place, rank)
    return rank


@triton.jit
def _keep_groups(
    ranked: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, PADDED: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    experts = tl.arange(0, ranked.shape[0])[None, :]
    member = experts // (EXPERTS // GROUPS) == tl.arange(0, PADDED)[:, None]
    grouped = tl.where(member, ranked[None, :], -float("inf"))
    second = tl.max(tl.where(experts == tl.argmax(grouped, 1)[:, None], -float("inf"), grouped), 1)
    kept = _ranks(tl.max(grouped, 1) + second, GROUPS, KEPT) < KEPT
    return tl.max(tl.where(kept[:, None], grouped, -float("inf")), 0)


@triton.jit
def choose_experts(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    hidden: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    x: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> None:
    """One token's top-k and their weights. NaN ranks last, and spoils only the weights.

    With a `gain`, a second program for each token writes its normalised row, which the experts will read.
    """
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    if gain is not None:  # noqa: SIM102
        if tl.program_id(1) == 1:
            normalize_row(hidden + token * WIDTH, gain, eps, x + token * WIDTH, WIDTH)
            return
    logit = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, other=-float("inf"))
    ranked = tl.sigmoid(logit) if SIGMOID else logit
    if bias is not None:
        ranked += tl.load(bias + experts, experts < EXPERTS, other=0.0)
    ranked = tl.where(ranked == ranked, ranked, -float("inf"))
    if TOP_GROUPS < GROUPS:
        ranked = _keep_groups(ranked, EXPERTS, GROUPS, PADDED_GROUPS, TOP_GROUPS)
    rank = _ranks(ranked, EXPERTS, TOP_K)
    chosen = rank < TOP_K
    mass = tl.sigmoid(logit) if SIGMOID else tl.exp(logit - tl.sum(tl.where(rank == 0, logit, 0.0)))
    if NORMALIZE:
        total = tl.sum(tl.where(chosen | (logit != logit), mass, 0.0)) + 1e-20
    else:
        total = 1 + tl.sum(tl.where(logit != logit, mass, 0.0)) if SIGMOID else tl.sum(mass)
    tl.store(ids + token * TOP_K + rank, experts, chosen)
    tl.store(weights + token * TOP_K + rank, mass / total * scale, chosen)


def choose(
    logits: Tensor, top_k: int, how: Scoring[Tensor], hidden: Tensor, norm: Norm[Tensor] | None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `Kernels.gate`, from the logits on. `hidden` is packed float32."""
    (tokens, experts), width = logits.shape, hidden.shape[1]
    if not 1 <= top_k <= experts:
        raise ValueError("top_k must be between 1 and the number of experts")
    ids, weights = logits.new_empty((tokens, top_k), dtype=torch.int32), logits.new_empty(tokens, top_k)
    sizes = experts, triton.next_power_of_2(experts), top_k, how.sigmoid, how.normalize
    groups = how.groups, triton.next_power_of_2(how.groups), how.top_groups
    x = torch.empty_like(hidden) if norm else hidden
    rows = hidden, *norm_arguments(norm, width), x, width
    arguments = logits, ids, weights, how.bias, float(how.scale), *rows, *sizes, *groups
    warps = 1 if how.groups == 1 and width <= _WIDEST_FOR_A_WARP else 4
    gpu.launch(choose_experts, (tokens, 2 if norm else 1), *arguments, num_warps=warps)
    return x, ids, weights


@triton.jit(do_not_specialize=["count"])
def list_pairs(
    ids: tl.tensor,
    pairs: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(ids + pair, pair < count, other=-1)
    kept = (expert >= 0) & (expert < EXPERTS)
    tl.store(pairs + pair, pair // TOP_K, pair < count)
    tl.store(pairs + count + pair, tl.where(kept, expert, -1), pair < count)
    tl.store(slots + pair, tl.where(kept, pair, -1), pair < count)


def keep_whole(x: Tensor, ids: Tensor, experts: int) -> tuple[list[DeviceShare[Tensor]], Tensor]:
    """The one share of a single worker. Nothing leaves the device, so an id out of range is just dropped."""
    count = ids.numel()
    pairs, slots = ids.new_empty(2, count), torch.empty_like(ids)
    gpu.launch(
        list_pairs, (triton.cdiv(count, _BLOCK),), ids, pairs, slots, count, experts, ids.shape[1], _BLOCK
    )
    return [DeviceShare(x, pairs)], slots


def split(
    x: Tensor, ids: Tensor, owners: Owners, workers: int, on_host: Collection[int]
) -> tuple[list[Share[Tensor]], Tensor]:
    experts, *host_x = gpu.to_host([ids, x] if on_host else [ids])
    shares, places = zip(*_shares(x, experts, owners, workers, on_host, *host_x), strict=True)
    slots, order = np.full(experts.size, -1, np.int32), np.concatenate(places)
    slots[order] = np.arange(len(order))
    return list(shares), gpu.to_device(slots, x.device).view(ids.shape)


def deal(
    x: Tensor, ids: Tensor, weights: Tensor, owners: Owners, workers: int, on_host: Collection[int]
) -> list[WeightedShare[Tensor]]:
    experts, host_weights, *host_x = gpu.to_host([ids, weights, x] if on_host else [ids, weights])
    return [
        WeightedShare(*share, (places // ids.shape[1]).astype(np.int32), host_weights.take(places))
        for share, places in _shares(x, experts, owners, workers, on_host, *host_x)
    ]


def _shares(
    x: Tensor, ids: Host, owners: Owners, workers: int, on_host: Collection[int], host_x: Any = None
) -> Iterator[tuple[Share[Tensor], Host]]:
    """Each worker's share, and where its pairs lie in the flattened `ids`.

    The sizes of the shares must reach the host in any case, so the pairs are dealt out there.
    """
    experts = ids.ravel()
    if experts.size and not -1 <= experts.min() <= experts.max() < len(owners.table):
        raise ValueError(f"an expert is outside [-1, {len(owners.table)})")
    kept = np.flatnonzero(experts >= 0)
    chosen = owners.of(ids).ravel()
    order = kept[np.argsort(chosen[kept], kind="stable")]
    worker, token = chosen[order], order // ids.shape[1]
    opens_row = np.diff(worker * np.int64(len(x)) + token, prepend=-1) != 0
    row, tokens = opens_row.cumsum() - 1, token[opens_row]

    rows = x.index_select(0, gpu.to_device(tokens.astype(np.int32), x.device))
    pair_ends, row_ends = (
        w.searchsorted(np.arange(workers + 1)).tolist() for w in (worker, worker[opens_row])
    )
    for w in range(workers):
        own_pairs, own_rows = slice(*pair_ends[w : w + 2]), slice(*row_ends[w : w + 2])
        pairs = np.array([row[own_pairs] - row_ends[w], experts[order[own_pairs]]], np.int32)
        yield Share(host_x[tokens[own_rows]] if w in on_host else rows[own_rows], pairs), order[own_pairs]


@triton.jit(do_not_specialize=["count"])
def combine_rows(
    rows: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(TOP_K):
        slot = tl.load(slots + token * TOP_K + place).to(tl.int64)
        kept = (slot >= 0) & (slot < count)
        weight = tl.load(weights + token * TOP_K + place, kept, other=0.0)
        y += weight * tl.load(rows + slot * WIDTH + columns, kept & (columns < WIDTH), other=0.0)
    tl.store(out + token * WIDTH + columns, y, columns < WIDTH)


def combine(parts: Sequence[Tensor], slots: Tensor, weights: Tensor, width: int) -> Tensor:
    tokens, top_k = slots.shape
    if weights.shape != slots.shape or any(part.shape[1:] != (width,) for part in parts):
        raise ValueError("the parts, slots and weights do not fit each other")
    out = slots.new_empty((tokens, width), dtype=torch.float32)
    rows = gpu.packed(
        torch.cat(list(parts)) if len(parts) > 1 else parts[0] if parts else out[:0], torch.float32
    )
    arguments = rows, gpu.packed(slots, torch.int32), gpu.packed(weights, torch.float32), out, len(rows)
    gpu.launch(combine_rows, (tokens, triton.cdiv(width, _BLOCK)), *arguments, width, top_k, _BLOCK)
    return out
