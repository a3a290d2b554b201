"""The seconds that a token takes on CPU hosts, from their rates. Pure functions.

The router computes a layer's dense part, and then waits for the slowest host of its experts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from expertd.planner.workload import PROMPT_TOKENS, ModelWorkload
from expertd_kernels import Host

# Every assumed constant is here. The sections named are those of docs/performance.md.
# The software's seconds in a round trip, from "What separate processes cost".
SHM_ROUND_TRIP, GLOO_ROUND_TRIP = 0.1e-3, 0.6e-3
# Bytes a second, for a checkpoint that cannot be read directly: a slow NVMe drive, or a cloud's disk.
NOMINAL_DISK = 1e9
# TCP's payload is 1,448 of the 1,538 bytes that a full Ethernet frame takes.
LINK_PAYLOAD = 0.94
# The part of the processes' planned overhead that one short request touches, measured on Granite.
USED_OVERHEAD = 0.55
# Decode's seconds for small kernels, Python and sampling: "Where a token's time goes" has 4 to 5 ms for 48.
_SUBLAYER_SECONDS = 90e-6
# The router's time in a prefill over that of its projections, for attention, gates and sums. It is fitted
# to Granite's prefill on one thread of an AMD EPYC.
_ROUTER_PREFILL_FACTOR = 2.0
# Decode's miss rate is the offloaded share to this power, which fits the hit rates of "Offload".
_MISS_EXPONENT = 2.0
# A miss that the page cache serves takes this many times as long as a hit, from "Offload".
_CACHED_MISS = 2.0
# The part of the misses' own arithmetic that is done while later ones are read. It is assumed.
_MISS_OVERLAP = 0.5

_SIMULATED_CALLS = 4096


class KernelRates(NamedTuple):
    bytes_per_second: float  # of weights, for one row
    flops: float  # a second, for a prefill's rows


class HostRates(NamedTuple):
    dense: KernelRates
    experts: KernelRates
    disk: float  # bytes a second


@dataclass(frozen=True)
class ExpertHost:
    """All the workers of one host, since they share its cores and its disk."""

    placed: int  # experts
    capacity: int  # the experts that its workers keep resident
    page_cache: int  # the bytes that its processes leave
    round_trip: float = 0.0  # seconds, the software's included
    speed: float = 1.0  # of its kernels, as a multiple of the router's host
    remote: bool = False

    @property
    def offloaded(self) -> int:
        return max(self.placed - self.capacity, 0)

    def on_disk(self, expert_bytes: float) -> float:
        """How many offloaded experts the page cache has no room for. It keeps the hottest."""
        return max(self.offloaded - self.page_cache / expert_bytes, 0)


class TokenTime(NamedTuple):
    """In seconds."""

    total: float
    router: float  # for which it computes


def decode_time(
    work: ModelWorkload, rates: HostRates, hosts: Sequence[ExpertHost], bandwidth: float
) -> TokenTime:
    """Of one stream. Remote hosts share the router's link, which carries `bandwidth` bytes a second."""
    dense = (work.projection_bytes + work.head_bytes) / rates.dense.bytes_per_second
    router = dense + work.sublayers * _SUBLAYER_SECONDS

    hosts, random = [host for host in hosts if host.placed], np.random.default_rng(0)
    placed = np.array([host.placed for host in hosts])
    needed = random.multinomial(work.top_k, placed / placed.sum(), _SIMULATED_CALLS).T  # [hosts, calls]
    rows = sum(count > 0 for host, count in zip(hosts, needed, strict=True) if host.remote)
    transfer = rows * work.link_bytes / bandwidth

    def reply_seconds(host: ExpertHost, count: Host) -> Host:
        each = work.expert_bytes / rates.experts.bytes_per_second / host.speed
        misses = random.binomial(count, (host.offloaded / host.placed) ** _MISS_EXPONENT)
        uncached = host.on_disk(work.expert_bytes) / max(host.offloaded, 1)
        reads = random.binomial(misses, uncached**_MISS_EXPONENT)
        busy = _busy_seconds(work, rates, host, count, misses, reads, each)
        return np.where(count > 0, busy + host.round_trip + (transfer if host.remote else 0), 0)

    layer = np.max(list(map(reply_seconds, hosts, needed)), axis=0).mean()
    return TokenTime(router + work.layers * float(layer), router)


def prefill_time(
    work: ModelWorkload, rates: HostRates, hosts: Sequence[ExpertHost], bandwidth: float
) -> TokenTime:
    """A token's part of a prompt's time. Each step reads each missing expert that it needs once."""
    hosts, tokens = [host for host in hosts if host.placed], work.step_tokens
    projections = max(
        tokens * work.projection_flops / rates.dense.flops,
        work.projection_bytes / rates.dense.bytes_per_second,
    )
    router = _ROUTER_PREFILL_FACTOR * projections + work.head_bytes / rates.dense.bytes_per_second

    reached = (1 - (1 - host.placed / work.experts) ** work.top_k for host in hosts if host.remote)
    transfer = tokens * sum(reached) * work.link_bytes / bandwidth
    flops = tokens * work.top_k * work.expert_flops / work.experts_used

    def reply_seconds(host: ExpertHost) -> float:
        parts = host.placed, host.offloaded, host.on_disk(work.expert_bytes)
        count, misses, reads = (work.experts_used * part / work.experts for part in parts)
        busy = _busy_seconds(
            work, rates, host, count, misses, reads, flops / rates.experts.flops / host.speed
        )
        return float(busy) + host.round_trip + (transfer if host.remote else 0)

    experts = work.layers * max(map(reply_seconds, hosts))
    # With its cores to itself, the router attends to half a step while the other half is at the workers.
    step = max(router, experts) if all(host.remote for host in hosts) else router + experts
    return TokenTime(*(work.prefill_steps * seconds / PROMPT_TOKENS for seconds in (step, router)))


def _busy_seconds(
    work: ModelWorkload,
    rates: HostRates,
    host: ExpertHost,
    count: Host | float,
    misses: Host | float,
    reads: Host | float,
    each: float,
) -> Host:
    """A host's time for a call of `count` experts, each of which takes `each` seconds of arithmetic.

    `misses` of them are not resident, and `reads` of those are not in the page cache either.
    """
    copy = (_CACHED_MISS - 1) * work.expert_bytes / rates.experts.bytes_per_second / host.speed
    computing, after_reading = count * each + misses * copy, (1 - _MISS_OVERLAP) * reads * each
    return np.asarray(np.maximum(computing, reads * work.expert_bytes / rates.disk + after_reading))
