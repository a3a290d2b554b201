"""How many experts each worker should have, given its memory and its speed. Pure functions.

A layer takes as long as its slowest worker, and a token picks only a few experts. So a quota in proportion
to speed can slow the server: now and then the slow worker gets half of a token's experts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from expertd.rpc.stats import MEASURED_EXPERTS
from expertd_kernels import Host

# Workers count as equal unless one's call takes this many times as long, after adding this to both.
_UNEQUAL, _NOISE_SECONDS = 1.5, 1e-3
_WORTH_JOINING = 0.9  # slower workers get experts only if a call then takes under this part of its time
_MISS_BYTES_A_SECOND = 4e9  # nominal: between a fast disk and the page cache
_SIMULATED_CALLS = 4096


class Speed(NamedTuple):
    """A worker's latencies in seconds, its link included."""

    call: float = 0.0  # for a call with no work
    expert: float = 1e-4  # for each resident expert in it

    @property
    def typical(self) -> float:
        return self.call + MEASURED_EXPERTS * self.expert


def quotas(speeds: Sequence[Speed], capacities: Sequence[int], experts: int, expert_bytes: int) -> Host:
    """Each worker's number of experts, as floats that sum to `experts`."""
    calls, work = np.array(_rounded(speeds)).T
    room, typical = np.array(capacities, float), calls + MEASURED_EXPERTS * work

    def call_seconds(counts: Host) -> float:
        needed = np.random.default_rng(0).multinomial(MEASURED_EXPERTS, counts / experts, _SIMULATED_CALLS)
        missing = np.maximum(1 - room / np.maximum(counts, 1), 0)
        each = work + missing * expert_bytes / _MISS_BYTES_A_SECOND
        return float(((needed > 0) * calls + needed * each).max(1).mean())

    def best_with(slowest: float) -> Host:
        weights = [(typical <= slowest) * (typical.min() / typical) ** power for power in (1, 1.5, 2, 4)]
        return min((_spread(experts, weight, room) for weight in weights), key=call_seconds)

    best, *others = map(best_with, np.unique(typical))
    for counts in others:
        if call_seconds(counts) < _WORTH_JOINING * call_seconds(best):
            best = counts
    return best


def _rounded(speeds: Sequence[Speed]) -> list[Speed]:
    """Each takes the speed of the fastest that it cannot be told from."""
    rounded: dict[Speed, Speed] = {}
    first = min(speeds, key=lambda speed: speed.typical)
    for speed in sorted(speeds, key=lambda speed: speed.typical):
        if speed.typical + _NOISE_SECONDS > _UNEQUAL * (first.typical + _NOISE_SECONDS):
            first = speed
        rounded[speed] = first
    return [rounded[speed] for speed in speeds]


def _spread(total: int, weights: Host, room: Host) -> Host:
    """Spreads in proportion to the weights, but none exceeds its room while another has some left."""
    room = room * (weights > 0)
    if room.sum() <= total:
        return np.asarray(room + (total - room.sum()) * weights / weights.sum())
    full = np.zeros(len(room), bool)
    while True:
        counts = np.where(full, room, (total - room[full].sum()) * weights / weights[~full].sum())
        if (counts <= room + 1e-9).all():
            return counts
        full |= counts > room
