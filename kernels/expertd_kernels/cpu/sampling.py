"""Sampling and log-probabilities in NumPy. Rows are taken one at a time, so a batch cannot change one."""

from collections.abc import Sequence

import numpy as np

from expertd_kernels.interface import Sampling, Scores
from expertd_kernels.weights import Host


def draw(logits: Host, how: Sampling) -> int:
    """Inverts the cumulative distribution of the kept tokens, taken in the order of their ids."""
    best = int(logits.argmax())  # the first NaN, if there is one
    if not np.isfinite(logits[best]):
        return -1
    if how.temperature == 0 or how.top_k == 1:
        return best

    def running_mass(values: Host) -> Host:
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf
            mass: Host = np.exp((values - logits[best]).astype(np.float64) / how.temperature)
        if how.min_p:
            mass[mass < how.min_p] = 0
        return mass.cumsum()

    keep = min(how.top_k or len(logits), len(logits))
    if how.top_p < 1:
        running = running_mass(np.sort(logits)[::-1][:keep])
        keep = int(running.searchsorted(how.top_p * running[-1])) + 1
    kept = _best(logits, keep) if keep < len(logits) else None
    running = running_mass(logits if kept is None else logits[kept])
    index = int(running.searchsorted(how.draw * running[-1], side="right"))
    return index if kept is None else int(kept[index])


def score(logits: Host, tokens: Sequence[int], count: int) -> Scores:
    count = min(count, logits.shape[1])
    top = (len(logits), count)
    scores = Scores(
        np.full(len(logits), np.nan, np.float32), np.zeros(top, np.int64), np.zeros(top, np.float32)
    )
    for t, (row, token) in enumerate(zip(logits, tokens, strict=True)):
        peak = row.max()
        if not np.isfinite(peak):
            continue
        log_total = np.log(np.exp(row - peak).sum())
        scores.chosen[t] = row[token] - peak - log_total
        if count:
            best = _best(row, count)
            scores.top_tokens[t] = best = best[np.argsort(-row[best], kind="stable")]
            scores.top[t] = row[best] - peak - log_total
    return scores


def _best(logits: Host, count: int) -> Host:
    """The ids of the `count` largest, in ascending order. Ties go to the lowest id."""
    cutoff = np.partition(logits, -count)[-count]
    kept = logits > cutoff
    kept[np.flatnonzero(logits == cutoff)[: count - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)
