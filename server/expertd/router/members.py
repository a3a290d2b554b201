"""Who is in the pool, and the plan that follows from it."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from expertd.errors import Unavailable
from expertd.router.member import Member
from expertd.router.placement import place, placed_on
from expertd.sizes import format_size
from expertd_kernels import Host

log = logging.getLogger("expertd.router")


class Plan(NamedTuple):
    members: tuple[Member, ...]
    owners: list[Host]  # for each layer, each expert's index in `members`
    on_host: frozenset[int]  # the members whose rows pass through the host


class Members:
    """There is a plan while at least `required` workers have loaded their experts."""

    def __init__(self, experts: Sequence[int], required: int, on_change: Callable[[bool], None]) -> None:
        self._experts, self._required, self._on_change = experts, required, on_change
        self._seats: list[Member | None] = []  # a newcomer takes an empty one, so that few experts move
        self._plan: Plan | None = None
        self._last_loss = ""
        self._numbers = itertools.count()
        self._closed = False
        self._lock, self._placing = threading.Lock(), threading.Lock()

    def new_id(self) -> str:
        return f"worker-{next(self._numbers)}"

    def present(self) -> tuple[Member, ...]:
        return tuple(member for member in self._seats if member)

    def plan(self) -> Plan:
        if plan := self._plan:
            return plan
        count = len(self.present())
        state = "the workers are loading their experts"
        if count < self._required:
            state = f"{count} of {self._required} workers are present"
        raise Unavailable(self._last_loss + state)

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
            if self._plan and member in self._plan.members:
                self._last_loss = f"{member.id} was lost ({member.mailbox.reason}); "
                self._publish(None)
        if not self._closed:
            log.warning("%s (pid %d) was lost: %s", member.id, member.pid, member.mailbox.reason)
            self._place_soon()

    def _place_soon(self) -> None:
        threading.Thread(target=self._place, name="placement", daemon=True).start()

    def _place(self) -> None:
        """The old plan serves until the new one is loaded."""
        with self._placing:
            members = self.present()
            if len(members) < self._required or (self._plan and self._plan.members == members):
                return
            on_host = frozenset(index for index, member in enumerate(members) if member.link.on_host)
            plan = Plan(members, place(self._experts, len(members)), on_host)
            with ThreadPoolExecutor(len(members)) as threads:
                list(threads.map(lambda index: _load(plan, index), range(len(members))))
            with self._lock:
                if all(member in self._seats for member in members):
                    _report_offload(members)
                    for member in members:
                        member.state = "ready"
                    self._last_loss = ""
                    self._publish(plan)
                    log.info("serving with %d workers", len(members))

    def _publish(self, plan: Plan | None) -> None:
        self._plan = plan
        self._on_change(plan is not None)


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
