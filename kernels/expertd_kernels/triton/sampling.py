"""Sampling and log-probabilities, with no sort of the vocabulary.

Each filter keeps the tokens whose logit is above a threshold, and those at it up to some id. A first launch,
spread over the card, finds the peak of each group of tokens. A second gives a row to one program, which
searches for the thresholds and draws. It reads only a shortlist: the groups whose peak reaches the threshold.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.interface import Sampling, Scores
from expertd_kernels.on_device import sampling_settings
from expertd_kernels.triton import device as gpu

_TILE = 4096  # the logits that a program holds at once. Rows of a small vocabulary share one.
_GROUP = tl.constexpr(64)
_PIVOTS = tl.constexpr(8)  # the thresholds that one pass over a shortlist tries
_SETTINGS = tl.constexpr(len(Sampling._fields))
_LARGEST = tl.constexpr(float(np.finfo(np.float32).max))
_INFINITY = tl.constexpr(float("inf"))
_UNDERFLOW = tl.constexpr(-745.0)  # below this exponent a token has no mass even in float64


class _Rows(NamedTuple):
    """A program's rows. A value of each row has the shape `[ROWS, 1]`, here and below."""

    logits: tl.tensor  # pointers
    shortlist: tl.tensor  # pointers
    group_peaks: tl.tensor  # [ROWS, GROUPS]
    peak: tl.tensor
    temperature: tl.tensor
    places: tl.tensor  # [1, BLOCK], counting from 0
    vocab: tl.tensor


class _Kept(NamedTuple):
    """The tokens that the filters have left."""

    threshold: tl.tensor
    last_tie: tl.tensor  # the highest id that is kept of those at the threshold
    listed: tl.tensor  # how many tokens the shortlist's groups have


@triton.jit
def _ordinal(values: tl.tensor) -> tl.tensor:
    """Numbers the float32 values in order, so that neighbours differ by 1."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def _value(ordinals: tl.tensor) -> tl.tensor:
    size = tl.abs(ordinals).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(ordinals < 0, -size, size)


@triton.jit
def _list_groups(rows: _Rows, threshold: tl.tensor) -> tl.tensor:
    """Rewrites the shortlist, in the order of the ids. Other threads than those that write it read it."""
    reaches = rows.group_peaks >= threshold
    groups = tl.arange(0, reaches.shape[1])[None, :]
    places = tl.cumsum(reaches.to(tl.int32), 1) - 1
    tl.debug_barrier()
    tl.store(rows.shortlist + places, groups, reaches)
    tl.debug_barrier()
    return tl.sum(reaches.to(tl.int32), 1, keep_dims=True) * _GROUP


@triton.jit
def _read(
    rows: _Rows, kept: _Kept, tile: tl.tensor, ceiling: tl.tensor, BY_MASS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile of the shortlist: ids, logits, and for each kept token up to the ceiling its mass, or else 1."""
    places = tile * rows.places.shape[1] + rows.places
    listed = places < kept.listed
    ids = tl.load(rows.shortlist + places // _GROUP, listed, other=0) * _GROUP + rows.places % _GROUP
    logits = tl.load(rows.logits + ids, listed & (ids < rows.vocab), other=-_INFINITY)
    counted = (logits > kept.threshold) | ((logits == kept.threshold) & (ids <= kept.last_tie))
    counted &= logits <= ceiling
    if BY_MASS:
        exponents = (tl.where(counted, logits, rows.peak) - rows.peak) * (1 / rows.temperature)
        weights = tl.where(counted, tl.exp(tl.maximum(exponents, -80.0)), 0.0)  # a kept token's is never 0
    else:
        weights = counted.to(tl.float32)
    return ids, logits, weights


@triton.jit
def _tile_weights(rows: _Rows, kept: _Kept, ceiling: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    tiles = tl.arange(0, rows.group_peaks.shape[1] * _GROUP // rows.places.shape[1])[None, :]
    sums = tl.zeros((rows.peak.shape[0], tiles.shape[1]), tl.float32)
    for tile in range(tl.cdiv(tl.max(kept.listed), rows.places.shape[1])):
        _, _, weights = _read(rows, kept, tile, ceiling, BY_MASS)
        sums = tl.where(tiles == tile, tl.sum(weights, 1, keep_dims=True), sums)
    return sums


@triton.jit
def _first_to_reach(names: tl.tensor, weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The name at which the running weight reaches the target. Failing that the last with a weight, or -1."""
    last = tl.max(tl.where(weights > 0, names, -1), 1, keep_dims=True)
    # A parallel sum may rise where the weight is zero.
    reached = (tl.cumsum(weights, 1) >= target) & (weights > 0)
    return tl.min(tl.where(reached, names, last), 1, keep_dims=True)


@triton.jit
def _locate(
    rows: _Rows, kept: _Kept, ceiling: tl.tensor, sums: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """The id at which the running weight reaches the target, given the `_tile_weights`."""
    if sums.shape[1] > 1:
        tiles = tl.arange(0, sums.shape[1])[None, :]
        tile = tl.maximum(_first_to_reach(tiles, sums, target), 0)
        target -= tl.sum(tl.where(tiles < tile, sums, 0.0), 1, keep_dims=True)
    else:
        tile = 0
    ids, _, weights = _read(rows, kept, tile, ceiling, BY_MASS)
    return _first_to_reach(ids, weights, target)


@triton.jit
def _pivots(rows: _Rows, low: tl.tensor, high: tl.tensor, passes: tl.tensor) -> tl.tensor:
    """Even steps in value shrink the shortlist soonest. Even steps in ordinals bound the number of passes."""
    steps = tl.arange(1, _PIVOTS + 1)[None, :]
    lowest, highest = _value(low), tl.minimum(_value(high), rows.peak)
    by_value = _ordinal(lowest + (highest - lowest) * (steps / (_PIVOTS + 1)))
    pivots = tl.where(passes < 2, by_value, low + (high - low) * steps // (_PIVOTS + 1))
    return tl.minimum(tl.maximum(pivots, low + 1), high)


@triton.jit
def _keep_best(
    rows: _Rows, kept: _Kept, wanted: tl.tensor, bound: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr
) -> _Kept:
    """In the wanted rows, the fewest best tokens whose weight reaches the target. None is below the bound."""
    low = _ordinal(tl.where(wanted, tl.maximum(bound, kept.threshold), kept.threshold))
    high = tl.where(wanted, _ordinal(rows.peak), low) + 1
    above = tl.zeros(target.shape, tl.float32)  # the weight from `high` up, which falls short
    listed, passes = _list_groups(rows, _value(low)), tl.full((), 0, tl.int32)
    while tl.max(high - low) > 1:
        pivots = _pivots(rows, low, high, passes)
        thresholds, sums = _value(pivots)[:, :, None], tl.zeros(pivots.shape, tl.float32)
        tiles = tl.cdiv(tl.max(listed), rows.places.shape[1])
        for tile in range(tiles):
            _, logits, weights = _read(
                rows, _Kept(kept.threshold, kept.last_tie, listed), tile, rows.peak, BY_MASS
            )
            sums += tl.sum(tl.where(logits[:, None, :] >= thresholds, weights[:, None, :], 0.0), 2)
        reached = (sums >= target) & (pivots < high)
        low = tl.max(tl.where(reached, pivots, low), 1, keep_dims=True)
        high = tl.min(tl.where(reached, high, pivots), 1, keep_dims=True)
        above = tl.max(tl.where(reached, above, sums), 1, keep_dims=True)
        if tiles > 1:
            listed = _list_groups(rows, _value(low))
        passes += 1
    threshold = _value(low)
    ties = _Kept(threshold, tl.where(threshold == kept.threshold, kept.last_tie, rows.vocab), listed)
    tied = _tile_weights(rows, ties, threshold, BY_MASS)
    last_tie = _locate(rows, ties, threshold, tied, target - above, BY_MASS)
    return _Kept(threshold, tl.where(wanted, last_tie, kept.last_tie), listed)


@triton.jit
def _top_k_bound(rows: _Rows, low: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """A logit that the peaks of k groups reach, or else `low`."""
    high = rows.peak
    if rows.group_peaks.shape[1] * _GROUP > rows.places.shape[1]:  # a shortlist of one tile is short enough
        for _ in range(16):
            middle = 0.5 * low + 0.5 * high
            enough = tl.sum((rows.group_peaks >= middle).to(tl.float32), 1, keep_dims=True) >= top_k
            low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return low


@triton.jit(do_not_specialize=["count"])
def find_group_peaks(
    logits: tl.tensor,
    group_peaks: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """NaN counts as infinity."""
    cells = tl.arange(0, ROWS * BLOCK // _GROUP)[:, None]
    row = tl.program_id(0).to(tl.int64) * ROWS + cells // (BLOCK // _GROUP)
    group = tl.program_id(1) * (BLOCK // _GROUP) + cells % (BLOCK // _GROUP)
    ids = group * _GROUP + tl.arange(0, _GROUP)[None, :]
    values = tl.load(logits + row * VOCAB + ids, (row < count) & (ids < VOCAB), other=-_INFINITY)
    peaks = tl.max(tl.where(values == values, values, _INFINITY), 1, keep_dims=True)
    tl.store(group_peaks + row * GROUPS + group, peaks, row < count)


@triton.jit(do_not_specialize=["count"])
def draw_tokens(
    logits: tl.tensor,
    group_peaks: tl.tensor,
    shortlists: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    groups, real = tl.arange(0, GROUPS)[None, :], row < count
    peaks = tl.load(group_peaks + row * GROUPS + groups, real & (groups * _GROUP < VOCAB), other=-_INFINITY)
    peak = tl.max(peaks, 1, keep_dims=True)
    finite = tl.abs(peak) <= _LARGEST
    peaks, peak = tl.where(finite, peaks, -_INFINITY), tl.where(finite, peak, 0.0)  # such a row lists nothing

    own = settings + row * _SETTINGS
    temperature = tl.load(own, real, other=0.0)
    sampled = finite & (temperature > 0)
    temperature = tl.where(sampled, tl.minimum(temperature, 1e27), 1.0)  # so that no threshold overflows
    # A greedy row has a min_p of 1 and a draw of 0.
    top_k, top_p = tl.load(own + 1, sampled, other=0.0), tl.load(own + 2, sampled, other=1.0)
    uniform, min_p = tl.load(own + 3, sampled, other=0.0), tl.load(own + 4, sampled, other=1.0)

    places, vocab = tl.arange(0, BLOCK)[None, :], tl.full((ROWS, 1), VOCAB, tl.int32)
    rows = _Rows(logits + row * VOCAB, shortlists + row * GROUPS, peaks, peak, temperature, places, vocab)
    exponent = tl.where(min_p > 0, tl.log(tl.maximum(min_p, 1e-37)), _UNDERFLOW)
    threshold = peak + temperature * tl.where(min_p < 1, exponent, 0.0)
    kept = _Kept(threshold, vocab, _list_groups(rows, threshold))
    by_count, by_mass = (top_k > 0) & (top_k < VOCAB), top_p < 1
    if tl.max(by_count.to(tl.int32)) > 0:
        kept = _keep_best(rows, kept, by_count, _top_k_bound(rows, threshold, top_k), top_k, False)
    if tl.max(by_mass.to(tl.int32)) > 0:
        total = tl.sum(_tile_weights(rows, kept, peak, True), 1, keep_dims=True)
        # Even a whole vocabulary of tokens this light would weigh less than what top_p drops.
        light = tl.maximum((1 - top_p) * total * (0.5 / VOCAB), 1e-37)
        kept = _keep_best(rows, kept, by_mass, peak + temperature * tl.log(light), top_p * total, True)

    masses = _tile_weights(rows, kept, peak, True)
    just_past = _value(_ordinal(uniform * tl.sum(masses, 1, keep_dims=True)) + 1)
    tl.store(tokens + row, _locate(rows, kept, peak, masses, just_past, True), real)


def draw(logits: Tensor, settings: Tensor) -> Tensor:
    count, vocab = logits.shape
    if settings.shape != (count, _SETTINGS.value):
        raise ValueError("each row of logits must have one row of settings")
    logits, settings = gpu.packed(logits, torch.float32), gpu.packed(settings, torch.float32)
    padded = max(triton.next_power_of_2(vocab), 2 * _GROUP.value)
    groups, block = padded // _GROUP.value, min(padded, _TILE)
    peaks, shortlists = logits.new_empty(count, groups), logits.new_empty((count, groups), dtype=torch.int32)
    tokens, programs = shortlists.new_empty(count), triton.cdiv(count, _TILE // block)
    sizes = count, vocab, groups, _TILE // block, block
    gpu.launch(find_group_peaks, (programs, triton.cdiv(vocab, block)), logits, peaks, *sizes)
    gpu.launch(draw_tokens, (programs,), logits, peaks, shortlists, settings, tokens, *sizes, num_warps=8)
    return tokens


def sample(logits: Tensor, rows: Sequence[Sampling]) -> list[int]:
    tokens = draw(logits, gpu.to_device(sampling_settings(rows), logits.device))
    chosen: list[int] = gpu.to_host([tokens])[0].tolist()
    return chosen


def _best(logits: Tensor, count: int) -> Tensor:
    """`topk` breaks ties as it likes, so each token gets a key of its own, from its logit and then its id."""
    vocab, bits = logits.shape[1], logits.view(torch.int32)
    keys = (bits & 0x7FFFFFFF).mul_(bits.sign()).long().mul_(vocab)
    return keys.sub_(torch.arange(vocab, device=logits.device)).topk(min(count, vocab)).indices


def score(logits: Tensor, tokens: Sequence[int], count: int) -> Scores:
    logits = gpu.packed(logits, torch.float32)
    chosen = gpu.to_device(np.array(tokens, np.int64)[:, None], logits.device)
    best = _best(logits, count) if count else chosen[:, :0]
    logprobs = logits.log_softmax(1)
    return Scores(*gpu.to_host([logprobs.gather(1, chosen)[:, 0], best, logprobs.gather(1, best)]))
