"""Sends each call's rows to the least loaded of the workers that hold their expert."""

import numpy as np

from expertd_kernels import Host, Owners

# An expert's rows are dealt out in up to this many lots, one for every few tokens of the call.
# Lots that are any smaller would make two workers read the same weights for next to nothing.
_MAX_LOTS, _TOKENS_A_LOT = 8, 4


def owners_of(placed: Host, costs: Host) -> Owners:
    """Takes one layer's `placed[workers, E]`, and the time that each worker takes for a row."""
    table = placed.argmax(0).astype(np.int32)
    return Owners(table, _Chooser(table, placed, costs) if placed.sum() > len(table) else None)


class _Chooser:
    def __init__(self, table: Host, placed: Host, costs: Host) -> None:
        self._table, self._costs = table, costs.tolist()
        self._replicated = np.flatnonzero(placed.sum(0) > 1)
        self._holders = [np.flatnonzero(placed[:, expert]).tolist() for expert in self._replicated]
        self._sent = np.zeros(len(placed))  # breaks ties, so that small calls are spread too

    def __call__(self, ids: Host) -> Host:
        count = min(max(len(ids) // _TOKENS_A_LOT, 1), _MAX_LOTS)
        experts, costs = len(self._table), self._costs
        lots = ids * count + np.arange(len(ids))[:, None] % count
        rows = np.bincount(lots[ids >= 0], minlength=experts * count).reshape(experts, count)
        flexible = rows[self._replicated]
        rows[self._replicated] = 0
        busy = np.bincount(self._table, rows.sum(1), len(costs)).tolist()
        sent, chosen = self._sent.tolist(), self._table.repeat(count)
        largest_first = np.argsort(-flexible, axis=None, kind="stable")[: np.count_nonzero(flexible)]
        for entry, size in zip(largest_first.tolist(), flexible.take(largest_first).tolist(), strict=True):
            index, lot = divmod(entry, count)
            _, _, worker = min(((busy[w] + size) * costs[w], sent[w], w) for w in self._holders[index])
            chosen[self._replicated[index] * count + lot] = worker
            busy[worker] += size
        self._sent += busy
        return np.asarray(chosen[lots])
