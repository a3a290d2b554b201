"""A server on this host and on imagined ones: where its experts go, and what a further host changes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Self, TypeAlias

from expertd.config.imagined import ImaginedLink
from expertd.planner.cost_model import GLOO_ROUND_TRIP, LINK_PAYLOAD, ExpertHost, HostRates, TokenTime
from expertd.planner.workload import ModelWorkload
from expertd.router.placement.quotas import Speed, quotas
from expertd.rpc.stats import MEASURED_ROWS

Phase: TypeAlias = Callable[[ModelWorkload, HostRates, Sequence[ExpertHost], float], TokenTime]
_WORTHWHILE = 1.1  # A smaller gain is lost in the estimate's error.


@dataclass(frozen=True)
class HostWorkers:
    capacities: tuple[int, ...]  # the experts that each can keep resident
    page_cache: int  # the bytes that the host's processes leave
    speed: float = 1.0

    def as_host(self, round_trip: float, *, remote: bool) -> ExpertHost:
        return ExpertHost(0, sum(self.capacities), self.page_cache, round_trip, self.speed, remote)


@dataclass(frozen=True)
class Scenario:
    work: ModelWorkload
    rates: HostRates
    local: HostWorkers
    local_round_trip: float
    remote: tuple[HostWorkers, ...] = ()
    link: ImaginedLink | None = None  # None is a link that costs nothing

    def with_host(self, host: HostWorkers) -> Self:
        return replace(self, remote=(*self.remote, host))

    @property
    def bandwidth(self) -> float:
        """The link's, in bytes a second."""
        return LINK_PAYLOAD * self.link.bits_per_second / 8 if self.link else math.inf

    @cached_property
    def hosts(self) -> list[ExpertHost]:
        """With the experts placed by the router's own rule. This host comes first."""
        round_trip = GLOO_ROUND_TRIP + self.link.latency if self.link else 0.0
        workers = [self.local, *self.remote]
        empty = [self.local.as_host(self.local_round_trip, remote=False)]
        empty += [one.as_host(round_trip, remote=True) for one in self.remote]
        speeds = [self._speed(host) for host, one in zip(empty, workers, strict=True) for _ in one.capacities]
        capacities = [capacity for one in workers for capacity in one.capacities]
        counts = iter(quotas(speeds, capacities, self.work.experts, round(self.work.expert_bytes)))
        placed = (round(sum(islice(counts, len(one.capacities)))) for one in workers)
        return [replace(host, placed=count) for host, count in zip(empty, placed, strict=True)]

    @property
    def offloaded(self) -> int:
        return sum(host.offloaded for host in self.hosts)

    def time(self, phase: Phase) -> TokenTime:
        return phase(self.work, self.rates, self.hosts, self.bandwidth)

    def _speed(self, host: ExpertHost) -> Speed:
        """What the router would measure of one of its workers."""
        work, rates = self.work, self.rates.experts
        transfer = MEASURED_ROWS * work.link_bytes / self.bandwidth if host.remote else 0
        expert = max(
            work.expert_bytes / rates.bytes_per_second, MEASURED_ROWS * work.expert_flops / rates.flops
        )
        return Speed(host.round_trip + transfer, expert / host.speed)


def verdict(before: Scenario, after: Scenario, phase: Phase, name: str) -> str:
    """What the host that `after` adds does for a phase, as the rest of a sentence about that host."""
    gain = before.time(phase).total / after.time(phase).total
    if gain >= _WORTHWHILE:
        return f"would make {name} {gain:.1f} times as fast"
    effect = "slow" if gain <= 1 / _WORTHWHILE else "not help"
    return f"would {effect} {name}: {', and '.join(_obstacles(before, after, phase))}"


def _obstacles(before: Scenario, after: Scenario, phase: Phase) -> list[str]:
    now, then = before.time(phase), after.time(phase)
    obstacles = []
    if then.total / replace(after, link=None).time(phase).total >= _WORTHWHILE:
        obstacles.append("the link is too slow")
    if now.router >= now.total / 2:
        obstacles.append(f"the router's own share is {now.router / now.total:.0%} of the time")
    if not before.offloaded:
        return ["everything fits already", *obstacles]
    if obstacles:
        return obstacles
    if after.offloaded:
        return ["it is too slow or too small to take enough of the offloaded experts"]
    return ["it computes the offloaded experts no sooner than they are read and computed now"]
