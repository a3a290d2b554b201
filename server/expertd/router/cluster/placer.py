"""Decides what each worker should hold, and tells it.

A worker obeys only the oldest router that it serves. So one router places a shared pool, and the others
place only workers of their own, such as the one in their process.
"""

import gc
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
from expertd.runtime.errors import Superseded, Unavailable
from expertd.runtime.sizes import format_size
from expertd_kernels import Host

log = logging.getLogger("expertd.router")

_REPLICAS = 0.25  # by default, unless all workers share one processor, where a replica would gain nothing
_GATHERING_SECONDS = 3.0  # for a pool that is warm already to find a new router
_ENOUGH_ROWS = 64  # lately, for the average expert. Fewer say little of which are hot.
_WORTH_MOVING = 0.95  # of the imbalance, after a rebalancing


@dataclass(frozen=True)
class PlacerSettings:
    router: str = ""  # its id
    expert_bytes: int = 0
    replicas: float | None = None  # the most, as a part of the number of experts


class Placer:
    def __init__(
        self, members: Membership, endpoint: Endpoint, settings: PlacerSettings | None = None
    ) -> None:
        self.placements = 0
        self._members, self._endpoint, self._settings = members, endpoint, settings or PlacerSettings()
        self._keys = [
            (layer, expert) for layer, count in enumerate(members.layers) for expert in range(count)
        ]
        self._settled: object = None  # the situation that the last placement was for
        self._gathered = math.inf
        self._placing, self._queued = threading.Lock(), threading.Lock()
        members.listeners.append(self._place_soon)

    def rebalance_forever(self, seconds: float) -> NoReturn:
        while True:
            time.sleep(seconds)
            self.rebalance()

    def rebalance(self) -> None:
        """Follows the load and the workers' speeds, and stops waiting for lost workers to be replaced."""
        with self._placing:
            if self._members.started:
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
            members, present = self._members, self._members.present()
            # With too few, the missing ones are probably on their way, and would get their experts back.
            urgent = any(member.placed is None or member.stats.draining for member in present)
            self._gathered = min(self._gathered, time.monotonic() + _GATHERING_SECONDS)
            if not urgent and (left := self._gathered - time.monotonic()) > 0:
                self._place_in(left)
            elif len(present) >= members.required or (members.started and urgent):
                self._try_placing(rebalancing=False)

    def _try_placing(self, *, rebalancing: bool) -> None:
        present = self._members.present()
        situation = [(one, one.stats.draining, self._leads(one) or -one.placement) for one in present]
        staying = [member for member in present if not member.stats.draining]
        changed = situation != self._settled
        if (
            self._members.closed
            or not any(map(self._leads, present))
            or not (staying and (changed or rebalancing))
        ):
            return
        try:
            held, target = self._decide(staying, changed)
            if target is not None:
                self._carry_out(staying, held, target)
            self._tell([one for one in present if one.stats.draining], np.zeros((len(present), 0), bool))
            self._settled = situation
            if changed:
                gc.collect()  # tracebacks keep a lost worker's link in a cycle, and its descriptors with it
        except Unavailable as error:  # that loss, or that new router, brings another placement
            log.debug("a placement was given up: %s", error)

    def _decide(self, workers: Sequence[Member], changed: bool) -> tuple[Host, Host | None]:
        """What the workers hold, and what they should hold, unless that is not worth a move."""
        layers, total = self._members.layers, len(self._keys)
        held = np.array([np.zeros(total, bool) if one.placed is None else one.placed for one in workers])
        load = self._load(workers) if len(workers) > 1 else None
        if not changed and load is None:
            return held, None
        capacities = np.array([member.stats.capacity for member in workers])

        def quotas_at(speeds: Sequence[Speed]) -> Host:
            return quotas(speeds, capacities.tolist(), total, self._settings.expert_bytes)

        counts = quotas_at(speeds.compare(workers, self._endpoint, quotas_at, afresh=not changed))
        replicas = self._settings.replicas
        if replicas is None:
            replicas = _REPLICAS * (len({member.processor for member in workers}) > 1)
        spare = np.clip(capacities - np.ceil(counts), 0, counts * replicas).astype(int)
        target = place(layers, counts, held, load, spare, swap=not changed)
        if not changed and load is not None:
            reshared = target.sum() > held.sum() or not speeds.are_close(target.sum(1), held.sum(1))
            before, after = (imbalance(layers, placed, counts, load) for placed in (held, target))
            if not reshared and after > _WORTH_MOVING * before:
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
        _report_offload(workers)

    def _tell(self, workers: Sequence[Member], placed: Host) -> None:
        def tell(member: Member, row: Host) -> None:
            if self._leads(member):
                if member.placed is None:
                    member.experts = int(row.sum())
                _ask(member, lambda: member.control.load([self._keys[n] for n in np.flatnonzero(row)]))
                self._members.refresh(member)

        with ThreadPoolExecutor(len(workers) or 1) as threads:
            list(threads.map(tell, workers, placed))

    def _load(self, workers: Sequence[Member]) -> Host | None:
        """From the workers, so that it counts every router's rows."""
        load: Host = np.sum([member.control.experts().loads for member in workers], axis=0)
        return load if load.mean() * LOAD_SECONDS >= _ENOUGH_ROWS else None

    def _leads(self, member: Member) -> bool:
        return member.stats.rebalancer in ("", self._settings.router)


def _ask(member: Member, load: Callable[[], None]) -> None:
    try:
        load()
    except Superseded:
        raise
    except Exception as error:
        member.store.close(f"it could not load its experts: {error}")
        raise Unavailable(str(error)) from error


def _report_offload(members: Sequence[Member]) -> None:
    short = [(max(member.experts - member.stats.capacity, 0), member.stats) for member in members]
    if count := sum(missing for missing, _ in short):
        size = sum(missing * stats.budget_bytes // stats.capacity for missing, stats in short if missing)
        total, room = sum(member.experts for member in members), sum(stats.budget_bytes for _, stats in short)
        message = "%d of %d experts (%s) are offloaded, and are read as needed; the workers have room for %s"
        log.warning(message, count, total, format_size(size), format_size(room))
