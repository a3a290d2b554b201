"""Sampling and log-probabilities, in torch on the device. Each waits for it once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from expertd_kernels.interface import Sampling, Scores
from expertd_kernels.triton import device as gpu

_ROWS_AT_ONCE = 32  # bounds the float64 copies of the logits


def sample(logits: Tensor, rows: Sequence[Sampling]) -> list[int]:
    peaks, tokens = logits.max(1)
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        some = slice(first, first + _ROWS_AT_ONCE)
        if any(how.temperature for how in rows[some]):
            tokens[some] = _draw(logits[some], peaks[some], tokens[some], rows[some])
    chosen: list[int] = gpu.to_host([tokens.masked_fill(~peaks.isfinite(), -1)])[0].tolist()
    return chosen


def draw(logits: Tensor, settings: Tensor) -> Tensor:
    peaks, best = logits.max(1)
    temperature, top_k, top_p, uniform, min_p = settings.double().split(1, dim=1)
    mass = ((logits - peaks[:, None]).double() / temperature).exp()
    order = logits.argsort(dim=1, descending=True, stable=True)
    rank = torch.arange(logits.shape[1], device=logits.device)
    ranked = mass.masked_fill(mass < min_p, 0).gather(1, order).masked_fill((rank >= top_k) & (top_k > 0), 0)
    running = ranked.cumsum(1)
    last = (running < top_p * running[:, -1:]).sum(1, keepdim=True)
    mass = mass.scatter(1, order, ranked.masked_fill((rank > last) & (top_p < 1), 0))
    running = mass.cumsum(1)
    found, drawn = ((running > uniform * running[:, -1:]) & (mass > 0)).to(torch.uint8).max(1)
    return torch.where(found > 0, drawn, best).masked_fill(~peaks.isfinite(), -1).int()


def _draw(logits: Tensor, peaks: Tensor, best: Tensor, rows: Sequence[Sampling]) -> Tensor:
    """Inverts the cumulative distribution of the kept tokens, taken in the order of their ids."""
    settings = gpu.to_device(np.array(rows, np.float64), logits.device)
    temperature, top_k, top_p, draw, min_p = settings.split(1, dim=1)
    mass = ((logits - peaks[:, None]).double() / temperature).exp()
    if any(how.min_p for how in rows):
        mass = mass.masked_fill(mass < min_p, 0)
    if any(how.top_k or how.top_p < 1 for how in rows):
        order = logits.argsort(dim=1, descending=True, stable=True)
        rank = torch.arange(logits.shape[1], device=logits.device)
        ranked = mass.gather(1, order).masked_fill((rank >= top_k) & (top_k > 0), 0)
        running = ranked.cumsum(1)
        last = (running < top_p * running[:, -1:]).sum(1, keepdim=True)
        mass = mass.scatter(1, order, ranked.masked_fill((rank > last) & (top_p < 1), 0))
    running = mass.cumsum(1)
    # A parallel sum may rise where the mass is zero, so such a token is ruled out by name.
    passed = (running > draw * running[:, -1:]) & (mass > 0)
    found, drawn = passed.to(torch.uint8).max(1)
    return torch.where(found > 0, drawn, best)  # at temperature 0 the masses are NaN, and none passes


def score(logits: Tensor, tokens: Sequence[int], count: int) -> Scores:
    logprobs = logits.float().log_softmax(1)
    chosen = gpu.to_device(np.array(tokens, np.int64)[:, None], logits.device)
    best = logits.argsort(dim=1, descending=True, stable=True)[:, :count] if count else chosen[:, :0]
    return Scores(*gpu.to_host([logprobs.gather(1, chosen)[:, 0], best, logprobs.gather(1, best)]))
