"""Measures how fast each worker and its link are."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from expertd.links.base import DeviceRows, Endpoint, LinkError
from expertd.router.cluster.member import Member
from expertd.router.cluster.membership import Membership
from expertd.router.placement.quotas import Speed
from expertd.rpc.stats import MEASURED_ROWS
from expertd.runtime.errors import Unavailable
from expertd_kernels import Host, WeightedShare

_PROBE_SECONDS, _MIN_PROBES, _MAX_PROBES, _PROBED_ROWS = 0.1, 2, 40, 64
_ROUNDS = 3
_CLOSE = 0.05  # the part of the experts that may be on another worker


def are_close(counts: Host, others: Host) -> bool:
    return bool(np.abs(counts - others).sum() <= 2 * _CLOSE * counts.sum())


def compare(
    workers: Sequence[Member],
    membership: Membership,
    endpoint: Endpoint,
    quotas_at: Callable[[Sequence[Speed]], Host],
    *,
    afresh: bool,
) -> list[Speed]:
    """Estimates each worker's speed. A newcomer is taken to be as fast as the fastest.

    Measurements replace what is believed only if the best of several rounds would change the quotas.
    """
    known = list(filter(None, map(membership.speed_of, workers)))
    fastest = min(known, key=lambda speed: speed.typical, default=Speed())
    believed = [membership.speed_of(member) or fastest for member in workers]
    if len(workers) > 1 and (afresh or len(known) < len(workers)):
        best = np.full((len(workers), 3), np.inf)  # noise only adds
        for _ in range(_ROUNDS):
            best = np.minimum(best, _measure_all(workers, membership, endpoint))
            measured = [
                Speed(one, max(many - one, 0) * MEASURED_ROWS / _PROBED_ROWS + expert)
                for one, many, expert in best.tolist()
            ]
            if are_close(quotas_at(measured), quotas_at(believed)):
                break
        else:
            believed = measured
    membership.set_speeds(dict(zip(workers, believed, strict=True)))
    return believed


def _measure_all(
    workers: Sequence[Member], membership: Membership, endpoint: Endpoint
) -> list[tuple[float, float, float]]:
    """Times each one's link for a row and for many, and an expert. Those on one processor take turns."""

    def measure(group: list[Member]) -> dict[Member, tuple[float, float, float]]:
        probe = partial(_probe, membership=membership, endpoint=endpoint)
        return {
            one: (probe(one, rows=1), probe(one, rows=_PROBED_ROWS), one.control.measure()) for one in group
        }

    groups = defaultdict(list)
    for member in workers:
        groups[member.processor].append(member)
    with ThreadPoolExecutor(len(groups)) as threads:
        seconds = {
            member: taken for part in threads.map(measure, groups.values()) for member, taken in part.items()
        }
    return [seconds[member] for member in workers]


def _probe(member: Member, membership: Membership, endpoint: Endpoint, rows: int) -> float:
    """The best time of a call that needs no expert. Real calls go between."""
    if member.link.kind == "local":
        return 0.0
    share = WeightedShare(
        endpoint.kernels.zeros(rows, endpoint.shapes[0].hidden_size),
        np.array([range(rows), [-1] * rows], np.int32),
        np.arange(rows, dtype=np.int32),
        np.zeros(rows, np.float32),
    )
    times: list[float] = []
    member.probed = True
    try:
        while len(times) < _MIN_PROBES or (len(times) < _MAX_PROBES and sum(times) < _PROBE_SECONDS):
            with member.in_use:
                began = time.perf_counter()
                member.link.post(0, share, True)
                if isinstance(reply := member.link.collect(), DeviceRows):
                    endpoint.kernels.download(reply.rows[:1])
                times.append(time.perf_counter() - began)
    except LinkError as error:
        membership.lose(member, error)
        raise Unavailable(str(error)) from error
    finally:
        member.probed = False
    return min(times)
