"""Which experts each worker holds. Pure functions.

N is the experts of all layers, one layer after another. A placement is a bool `[workers, N]`, and an
expert's load is the rows that it gets, in any unit.
"""

from collections.abc import Sequence

import numpy as np

from expertd_kernels import Host

_MAX_IMBALANCE = 1.1  # a layer's busiest worker may have this many times its quota of the load
_REPLACEMENT_MARGIN = 1.25  # how much hotter an expert must be to take the place of a replica that is loaded


def spans(layers: Sequence[int]) -> list[slice]:
    """Where each layer's experts are among the N, given their numbers."""
    ends = np.cumsum(layers).tolist()
    return [slice(end - count, end) for count, end in zip(layers, ends, strict=True)]


def place(
    layers: Sequence[int],
    quotas: Host,
    held: Host,
    load: Host | None = None,
    spare: Host | None = None,
    *,
    swap: bool = True,
) -> Host:
    """Gives each worker its quota of every layer, and leaves experts where they are `held` if it can.

    With a `load`, it may `swap` experts to even that out, and fills `spare` slots with replicas.
    """
    placed = np.zeros_like(held)
    popularity = np.ones(held.shape[1]) if load is None else load + 1e-9 * (load.mean() or 1)
    for span, counts in zip(spans(layers), _counts(layers, quotas, held), strict=True):
        owners = _assign(counts, held[:, span], popularity[span])
        if swap and load is not None:
            _even_out(owners, quotas, popularity[span])
        placed[owners, np.arange(span.start, span.stop)] = True
    if load is not None and spare is not None:
        room = spare * (quotas > 0)
        ends = np.rint(np.cumsum([0, *layers]) * room.sum() / held.shape[1]).astype(int)
        for span, count in zip(spans(layers), np.diff(ends), strict=True):
            _replicate(placed[:, span], count, room, quotas, held[:, span], popularity[span])
    return placed


def cover(held: Host, weights: Host) -> Host:
    """Deals out the experts that nobody holds, in turn and in proportion to the weights."""
    orphans, takers = np.flatnonzero(~held.any(0)), np.flatnonzero(weights)
    parts = weights[takers] / weights.sum()
    counts = np.ceil(parts * len(orphans)).astype(int)
    due = np.concatenate([(np.arange(count) + 0.5) / part for count, part in zip(counts, parts, strict=True)])
    covered = held.copy()
    covered[np.repeat(takers, counts)[np.argsort(due, kind="stable")][: len(orphans)], orphans] = True
    return covered


def imbalance(layers: Sequence[int], placed: Host, quotas: Host, load: Host) -> float:
    """The busiest worker's load over its due, averaged over layers. Replicas share their load equally."""
    each = placed * load / np.maximum(placed.sum(0), 1)
    due = np.maximum(quotas / quotas.sum(), 1e-9)
    totals = [each[:, span].sum(1) for span in spans(layers)]
    return float(np.mean([(total / due).max() / total.sum() for total in totals if total.any()] or [1]))


def _counts(layers: Sequence[int], quotas: Host, held: Host) -> Host:
    """`[layers, workers]`: the quotas as whole numbers, rounded up where a worker already holds that many."""
    total = sum(layers)
    totals = np.floor(quotas + 1e-9).astype(int)
    claims = (quotas - totals).round(6) + 1e-7 * (held.sum(1) > totals)
    totals[np.argsort(-claims, kind="stable")[: total - totals.sum()]] += 1

    counts = np.floor(np.outer(layers, quotas) / total + 1e-9).astype(int)
    owed, free = totals - counts.sum(0), np.array(layers) - counts.sum(1)
    extra = np.zeros_like(counts)

    def give(layer: int, worker: int) -> None:
        extra[layer, worker] += 1
        owed[worker] -= 1
        free[layer] -= 1

    for layer, span in enumerate(spans(layers)):
        holders = np.flatnonzero((held[:, span].sum(1) > counts[layer]) & (owed > 0))
        for worker in holders[np.argsort(-owed[holders], kind="stable")][: free[layer]]:
            give(layer, worker)
    for layer in np.repeat(range(len(layers)), free):
        worker = np.lexsort((-owed, extra[layer], owed == 0))[0]
        give(layer, worker)
        # Two extra experts in one layer: trade one with a worker that has none here, and one elsewhere.
        trades = np.argwhere((extra > 0) & (extra[:, [worker]] == 0) & (extra[layer] == 0))
        if extra[layer, worker] > 1 and len(trades):
            elsewhere, other = trades[0]
            extra[[layer, layer, elsewhere, elsewhere], [worker, other, worker, other]] += [-1, 1, 1, -1]
    return np.asarray(counts + extra)


def _assign(counts: Host, held: Host, popularity: Host) -> Host:
    """Gives one layer's `owners[E]`. Experts with the fewest holders are assigned first."""
    owners, left, busy = np.full(len(popularity), -1), counts.copy(), np.zeros(len(counts))

    def assign(expert: int, candidates: Host) -> None:
        if candidates.any():
            worker = np.where(candidates, busy / np.maximum(counts, 1), np.inf).argmin()
            owners[expert] = worker
            left[worker] -= 1
            busy[worker] += popularity[expert]

    # A worker with too many gives up every other one, so that it loses hot and cold ones alike.
    hottest = np.argsort(-popularity, kind="stable")
    order = np.concatenate([hottest[::2], hottest[1::2]])
    for expert in order[np.argsort(held.sum(0)[order], kind="stable")]:
        assign(expert, held[:, expert] & (left > 0))
    for expert in hottest[owners[hottest] < 0]:
        assign(expert, left > 0)
    return owners


def _even_out(owners: Host, quotas: Host, popularity: Host) -> None:
    """Swaps one of the busiest worker's experts for another worker's, for as long as that helps."""
    due = np.maximum(quotas / quotas.sum() * popularity.sum(), 1e-30)
    for _ in owners:
        busy = np.bincount(owners, popularity, len(quotas))
        worker = (busy / due).argmax()
        worst, own = busy[worker] / due[worker], np.flatnonzero(owners == worker)
        shed = popularity[own, None] - popularity
        after = np.maximum((busy[worker] - shed) / due[worker], (busy[owners] + shed) / due[owners])
        given, taken = np.unravel_index(after.argmin(), after.shape)
        if worst <= _MAX_IMBALANCE or after[given, taken] > 0.99 * worst:
            return
        owners[own[given]], owners[taken] = owners[taken], worker


def _replicate(placed: Host, count: int, room: Host, quotas: Host, held: Host, popularity: Host) -> None:
    """Copies one layer's hottest expert to its least busy worker, `count` times. It uses up `room`."""
    for _ in range(count):
        each = popularity / placed.sum(0)
        possible = ~placed & (room > 0)[:, None]
        if not possible.any():
            return
        loaded = np.where(possible & held, _REPLACEMENT_MARGIN, 1)
        expert = np.where(possible.any(0), each * loaded.max(0), -1).argmax()
        busy = ((placed * each).sum(1) + each[expert] / 2) / np.maximum(quotas, 1e-9) / loaded[:, expert]
        worker = np.where(possible[:, expert], busy, np.inf).argmin()
        placed[worker, expert] = True
        room[worker] -= 1
