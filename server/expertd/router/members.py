"""Who is in the pool, and the plan that follows from it."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from expertd.errors import Unavailable
from expertd.router.member import Member
from expertd.router.placement import place, placed_on, without
from expertd.sizes import format_size
from expertd_kernels import Host

log = logging.getLogger("expertd.router")


class Plan(NamedTuple):
    members: tuple[Member, ...]
    owners: list[Host]  # for each layer, each expert's index in `members`
    on_host: frozenset[int]  # the members whose rows pass through the host


def _plan(members: tuple[Member, ...], owners: list[Host]) -> Plan:
    return Plan(
        members, owners, frozenset(index for index, member in enumerate(members) if member.link.on_host)
    )


class Members:
    """Serving starts once `required` workers have loaded their experts, and goes on while any is left."""

    def __init__(
        self, experts: Sequence[int], required: int, on_change: Callable[[bool], None], patience: float = 0.0
    ) -> None:
        self._experts, self._required = experts, required
        self._on_change, self._patience = on_change, patience
        self._seats: list[Member | None] = []  # a newcomer takes an empty one, so that few experts move
        self._plan: Plan | None = None
        self._placed: tuple[Member, ...] = ()  # the members that the last full placement was for
        self._last_loss = ""
        self._numbers = itertools.count()
        self._closed = False
        self._lock, self._placing = threading.Condition(), threading.Lock()

    def new_id(self) -> str:
        return f"worker-{next(self._numbers)}"

    def present(self) -> tuple[Member, ...]:
        return tuple(member for member in self._seats if member)

    def plan(self) -> Plan:
        """With no worker, it waits `patience` seconds for one."""
        if plan := self._plan:
            return plan
        with self._lock:
            if plan := self._lock.wait_for(lambda: self._plan, self._patience):
                return plan
            raise Unavailable(self.trouble())

    def trouble(self) -> str:
        """Why there is no plan, and nothing if there is one."""
        if self._plan:
            return ""
        count = len(self.present())
        missing = f"{count} of {self._required} workers are present"
        return self._last_loss + (
            missing if count < self._required else "the workers are loading their experts"
        )

    def add(self, member: Member) -> None:
        with self._lock:
            if None in self._seats:
                self._seats[self._seats.index(None)] = member
            else:
                self._seats.append(member)
        log.info(
            "%s joined: pid %d on %s, %s, over %s",
            member.id,
            member.pid,
            member.host,
            member.device,
            member.link.kind,
        )
        member.mailbox.on_close(lambda: self._remove(member))
        self._place_soon()

    def close(self) -> None:
        self._closed = True
        for member in self.present():
            member.mailbox.close("the router is stopping")

    def _remove(self, member: Member) -> None:
        with self._lock:
            self._seats[self._seats.index(member)] = None
            if (plan := self._plan) and member in plan.members:
                self._last_loss = f"{member.id} was lost ({member.mailbox.reason}); "
                lost, rest = plan.members.index(member), tuple(m for m in plan.members if m is not member)
                # At once, with no warm-up: any worker can compute any expert.
                self._publish(_plan(rest, without(plan.owners, lost, len(plan.members))) if rest else None)
        member.dismissed.set()
        if not self._closed:
            log.warning("%s (pid %d) was lost: %s", member.id, member.pid, member.mailbox.reason)
            self._place_soon()

    def _place_soon(self) -> None:
        threading.Thread(target=self._place, name="placement", daemon=True).start()

    def _place(self) -> None:
        """Newcomers load while the old plan serves. Only then are the others told what they may drop."""
        with self._placing:
            members = self.present()
            enough = len(members) >= self._required or (self._placed and not self._plan)
            if not members or not enough or members == self._placed:
                return
            plan = _plan(members, place(self._experts, len(members)))
            serving = [index for index, member in enumerate(members) if member.state == "ready"]
            _load_all(plan, [index for index in range(len(members)) if index not in serving])
            with self._lock:
                if not all(member in self._seats for member in members):
                    return  # that loss has asked for another placement
                for member in members:
                    member.state = "ready"
                self._placed, self._last_loss = members, ""
                self._publish(plan)
            _load_all(plan, serving)
            log.info("serving with %d workers", len(members))

    def _publish(self, plan: Plan | None) -> None:
        if plan:
            for index, member in enumerate(plan.members):
                member.experts = sum(int((owners == index).sum()) for owners in plan.owners)
            _report_offload(plan.members)
        self._plan = plan
        self._lock.notify_all()
        self._on_change(plan is not None)


def _load_all(plan: Plan, indices: Sequence[int]) -> None:
    with ThreadPoolExecutor(len(plan.members)) as threads:
        list(threads.map(lambda index: _load(plan, index), indices))


def _load(plan: Plan, index: int) -> None:
    member, experts = plan.members[index], placed_on(plan.owners, index)
    member.experts = len(experts)
    if member.state == "joined":
        member.state = "loading"
    try:
        member.control.load(experts)
        member.refresh()
    except Exception as error:
        member.mailbox.close(f"it could not load its experts: {error}")


def _report_offload(members: Sequence[Member]) -> None:
    short = [(max(member.experts - member.stats.capacity, 0), member.stats) for member in members]
    if count := sum(missing for missing, _ in short):
        size = sum(missing * stats.budget_bytes // stats.capacity for missing, stats in short if missing)
        total, room = sum(member.experts for member in members), sum(stats.budget_bytes for _, stats in short)
        message = "%d of %d experts (%s) are offloaded, and are read as needed; the workers have room for %s"
        log.warning(message, count, total, format_size(size), format_size(room))
