"""Measures how fast each worker and its link are."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from expertd.links.base import Link, Side
from expertd.router.member import Member
from expertd.router.shares import Speed
from expertd.stats import MEASURED_ROWS
from expertd_kernels import Host, Share

_PROBE_SECONDS, _LEAST_PROBES, _MOST_PROBES, _PROBED_ROWS = 0.3, 3, 40, 64
_ROUNDS = 3
_CLOSE = 0.05  # the part of the experts that may be on another worker


def probe(link: Link, side: Side) -> Speed:
    """Times calls that need no expert. The link must be out of use. Noise only adds, so the best counts."""

    def best(rows: int) -> float:
        x = side.kernels.zeros(rows, side.shapes[0].width)
        share = Share(x, np.array([range(rows), [-1] * rows], np.int32))
        times: list[float] = []
        while len(times) < _LEAST_PROBES or (len(times) < _MOST_PROBES and sum(times) < _PROBE_SECONDS):
            began = time.perf_counter()
            link.post(0, share)
            side.kernels.download(link.collect()[:1])
            times.append(time.perf_counter() - began)
        return min(times)

    call = best(1)
    return Speed(call, max(best(_PROBED_ROWS) - call, 0) * MEASURED_ROWS / _PROBED_ROWS)


def are_close(counts: Host, others: Host) -> bool:
    return bool(np.abs(counts - others).sum() <= 2 * _CLOSE * counts.sum())


def compare(
    workers: Sequence[Member], shares_at: Callable[[Sequence[Speed]], Host], *, afresh: bool
) -> list[Speed]:
    """Gives each worker its `speed`. A newcomer is taken to be as fast as the fastest.

    Measurements replace what is believed only if the best of several rounds would change the shares.
    """
    known = [member.speed for member in workers if member.speed]
    fastest = min(known, key=lambda speed: speed.typical, default=Speed())
    believed = [member.speed or fastest for member in workers]
    if len(workers) > 1 and (afresh or len(known) < len(workers)):
        best = np.full(len(workers), np.inf)
        for _ in range(_ROUNDS):
            best = np.minimum(best, _measure(workers))
            measured = [
                Speed(member.link_speed.call, member.link_speed.expert + seconds)
                for member, seconds in zip(workers, best.tolist(), strict=True)
            ]
            if are_close(shares_at(measured), shares_at(believed)):
                break
        else:
            believed = measured
    for member, speed in zip(workers, believed, strict=True):
        member.speed = speed
    return believed


def _measure(workers: Sequence[Member]) -> list[float]:
    """All at once, but for those that share a processor."""
    groups = defaultdict(list)
    for member in workers:
        groups[member.processor].append(member)
    with ThreadPoolExecutor(len(groups)) as threads:
        parts = threads.map(lambda group: {one: one.control.measure() for one in group}, groups.values())
        seconds = {member: taken for part in parts for member, taken in part.items()}
    return [seconds[member] for member in workers]
