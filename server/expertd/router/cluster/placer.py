"""Decides what each worker should hold, and tells it.

A worker takes placements only from its leader, the oldest router that it serves. So one router places a
shared workers, and the others place only workers of their own, such as the one in their process.
"""

import gc
import logging
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from expertd.links.base import Endpoint
from expertd.router.cluster import speeds
from expertd.router.cluster.member import Member
from expertd.router.cluster.membership import Membership
from expertd.router.placement.assignment import cover, imbalance, place
from expertd.router.placement.quotas import Speed, quotas
from expertd.rpc.stats import LOAD_SECONDS
from expertd.runtime.errors import Unavailable
from expertd.runtime.sizes import format_size
from expertd.weights.experts import expert_ids
from expertd_kernels import Host

log = logging.getLogger("expertd.router")

_REPLICAS = 0.25  # by default, unless all workers share one processor, where a replica would gain nothing
_DISCOVERY_SECONDS = 3.0  # for workers that are warm already to find a new router
_ENOUGH_ROWS = 64  # lately, for the average expert. Fewer say little of which are hot.
# The seconds between further measurements of a newcomer of another speed, since a host may have been busy.
_SECOND_LOOKS = 4.0, 12.0, 30.0
_PATIENCE_SECONDS = 2.0  # with a newcomer's loading, once another worker has gone or is going
_WORTH_MOVING = 0.95  # of the imbalance, after a rebalancing


@dataclass(frozen=True)
class PlacerConfig:
    router: str = ""  # its id
    expert_bytes: int = 0
    replicas: float | None = None  # the most, as a part of the number of experts


class Placer:
    def __init__(
        self, membership: Membership, endpoint: Endpoint, config: PlacerConfig | None = None
    ) -> None:
        self.placements = 0
        self._membership, self._endpoint, self._config = membership, endpoint, config or PlacerConfig()
        self._keys = expert_ids(membership.layers)
        self._settled: object = None  # the situation that the last placement was for
        self._discovery_ends = self._looks_again_at = math.inf
        self._second_looks: list[float] = []
        self._speeds_matter = False  # to the last quotas
        self._left_loading: set[Member] = set()  # Placements pass them over until they have finished.
        self._placing, self._queued = threading.Lock(), threading.Lock()
        membership.listeners.append(self._place_soon)

    def rebalance_forever(self, seconds: float) -> NoReturn:
        while True:
            time.sleep(seconds)
            self.rebalance()

    def rebalance(self) -> None:
        """Follows the load and the workers' speeds, and stops waiting for lost workers to be replaced."""
        with self._placing:
            if self._membership.started:
                self._try_placing(rebalancing=True)

    def _place_soon(self) -> None:
        if self._queued.acquire(blocking=False):
            threading.Thread(target=self._follow_change, name="placement", daemon=True).start()

    def _place_in(self, seconds: float) -> None:
        timer = threading.Timer(seconds, self._place_soon)
        timer.daemon = True
        timer.start()

    def _follow_change(self) -> None:
        with self._placing:
            self._queued.release()
            membership, present = self._membership, self._membership.present()
            # With too few, the missing ones are probably on their way, and would get their experts back.
            urgent = any(member.placed is None or member.stats.draining for member in present)
            self._discovery_ends = min(self._discovery_ends, time.monotonic() + _DISCOVERY_SECONDS)
            if not urgent and (left := self._discovery_ends - time.monotonic()) > 0:
                self._place_in(left)
            elif len(present) >= membership.required or (membership.started and urgent):
                self._try_placing(rebalancing=False)

    def _try_placing(self, *, rebalancing: bool) -> None:
        present = [member for member in self._membership.present() if member not in self._left_loading]
        situation = [(one, one.stats.draining, self._leads(one) or -one.placement) for one in present]
        staying = [member for member in present if not member.stats.draining]
        changed, looks_again = situation != self._settled, time.monotonic() >= self._looks_again_at
        if (
            self._membership.closed
            or not any(map(self._leads, present))
            or not (staying and (changed or rebalancing or looks_again))
        ):
            return
        if not all(map(self._membership.speed_of, staying)):
            self._second_looks = list(_SECOND_LOOKS)
        try:
            held, target = self._decide(staying, changed, looks_again, follows_load=changed or rebalancing)
            if target is not None:
                self._carry_out(staying, held, target)
            draining = [member for member in present if member.stats.draining]
            self._tell(draining, np.zeros((len(draining), 0), bool))
            self._settled = situation
            if changed or looks_again:
                self._plan_second_look()
            if changed:
                gc.collect()  # tracebacks keep a lost worker's link in a cycle, and its descriptors with it
        except Unavailable as error:  # that loss, or that new router, brings another placement
            log.debug("a placement was given up: %s", error)

    def _plan_second_look(self) -> None:
        self._looks_again_at = math.inf
        if not self._speeds_matter:
            self._second_looks = []
        if self._second_looks:
            seconds = self._second_looks.pop(0)
            self._looks_again_at = time.monotonic() + seconds
            self._place_in(seconds)

    def _decide(
        self, workers: Sequence[Member], changed: bool, looks_again: bool, *, follows_load: bool
    ) -> tuple[Host, Host | None]:
        """What the workers hold, and what they should hold, unless that is not worth a move."""
        layers, total = self._membership.layers, len(self._keys)
        held = np.array([np.zeros(total, bool) if one.placed is None else one.placed for one in workers])
        load = self._load(workers) if follows_load and len(workers) > 1 else None
        if not changed and not looks_again and load is None:
            return held, None
        capacities = np.array([member.stats.capacity for member in workers])

        def quotas_at(assumed: Sequence[Speed]) -> Host:
            return quotas(assumed, capacities.tolist(), total, self._config.expert_bytes)

        counts = quotas_at(
            speeds.compare(
                workers, self._membership, self._endpoint, quotas_at, afresh=looks_again or not changed
            )
        )
        self._speeds_matter = not speeds.are_close(counts, quotas_at([Speed()] * len(workers)))
        if not changed and load is None and speeds.are_close(counts, held.sum(1)):
            return held, None
        replicas = self._config.replicas
        if replicas is None:
            replicas = _REPLICAS if len({member.processor for member in workers}) > 1 else 0
        spare = np.clip(capacities - np.ceil(counts), 0, counts * replicas).astype(int)
        target = place(layers, counts, held, load, spare, swap=not changed)
        if not changed and load is not None:
            quotas_changed = target.sum() > held.sum() or not speeds.are_close(target.sum(1), held.sum(1))
            before, after = (imbalance(layers, placed, counts, load) for placed in (held, target))
            if not quotas_changed and after > _WORTH_MOVING * before:
                return held, None
        own = np.array(list(map(self._leads, workers)))
        target[~own] = held[~own]
        return held, cover(target, own * (counts + 1e-9)) if own.any() else target

    def _carry_out(self, workers: Sequence[Member], held: Host, target: Host) -> None:
        """Experts are loaded at their new place while the old one serves, and only then dropped there."""
        gaining = [n for n, one in enumerate(workers) if one.placed is None or (target[n] & ~held[n]).any()]
        self._tell([workers[n] for n in gaining], (held | target)[gaining])
        self._tell(workers, target)
        self.placements += 1
        listed = ", ".join(f"{one.id} has {row.sum()}" for one, row in zip(workers, target, strict=True))
        log.info("placed the experts, and %d moved: %s", (target & ~held).sum(), listed)
        self._report_offload(workers)

    def _tell(self, workers: Sequence[Member], placed: Host) -> None:
        def tell(member: Member, row: Host) -> None:
            if self._leads(member):
                member.load([self._keys[n] for n in np.flatnonzero(row)])
                self._membership.refresh(member)

        def staying() -> set[Member]:
            return {member for member in self._membership.present() if not member.stats.draining}

        before, threads = staying(), ThreadPoolExecutor(len(workers) or 1)
        loads = {threads.submit(tell, one, row): one for one, row in zip(workers, placed, strict=True)}
        threads.shutdown(wait=False)
        while unfinished := wait(loads, _PATIENCE_SECONDS).not_done:
            only_newcomers = all(loads[load].placed is None for load in unfinished)
            is_needed = before - staying() or (staying() - before and not self._membership.current_table)
            if self._membership.started and only_newcomers and is_needed:
                for load in unfinished:
                    self._leave_loading(loads[load], load)
                raise Unavailable("other workers cannot wait for a newcomer to load")
        for load in loads:
            load.result()

    def _leave_loading(self, member: Member, load: Future[None]) -> None:
        """Fetching a share may take minutes."""

        def take_back(_: object) -> None:
            self._left_loading.discard(member)
            self._place_soon()

        self._left_loading.add(member)
        load.add_done_callback(take_back)

    def _load(self, workers: Sequence[Member]) -> Host | None:
        """Asks the workers, so that the load counts every router's rows."""
        load: Host = np.sum([member.control.experts().loads for member in workers], axis=0)
        return load if load.mean() * LOAD_SECONDS >= _ENOUGH_ROWS else None

    def _leads(self, member: Member) -> bool:
        return member.stats.rebalancer in ("", self._config.router)

    def _report_offload(self, workers: Sequence[Member]) -> None:
        total = count = size = 0
        for member in workers:
            placed = self._membership.experts_on(member)
            total += placed
            if (missing := placed - member.stats.capacity) > 0:
                count += missing
                size += missing * member.stats.budget_bytes // member.stats.capacity
        if count:
            room = sum(member.stats.budget_bytes for member in workers)
            message = (
                "%d of %d experts (%s) are offloaded, and are read as needed; the workers have room for %s"
            )
            log.warning(message, count, total, format_size(size), format_size(room))
