"""Who is in the pool, and the plan that follows from it."""

import logging
import threading
from collections.abc import Callable, Sequence

from expertd.router.cluster.member import Member
from expertd.router.cluster.table import RoutingTable, build_table
from expertd.runtime.errors import Unavailable, WorkerLost

log = logging.getLogger("expertd.router")


class Membership:
    """Serving starts once `required` workers are warm, and goes on while any is left."""

    def __init__(self, layers: Sequence[int], required: int) -> None:
        """`layers` has each one's number of experts."""
        self.layers, self.required = layers, required
        self.started = self.closed = False
        self.failovers = 0
        self.listeners: list[Callable[[], None]] = []  # hear of each change, and must not block
        self._present: tuple[Member, ...] = ()
        self._plan: RoutingTable | None = None
        self._last_loss = ""
        self._lock = threading.Lock()

    def present(self) -> tuple[Member, ...]:
        """In the order of their ids."""
        return self._present

    def plan(self) -> RoutingTable:
        if plan := self._plan:
            return plan
        raise WorkerLost(self.unready_reason())

    def is_serving(self, member: Member) -> bool:
        plan = self._plan
        return plan is not None and member in plan.members

    def unready_reason(self) -> str:
        """Why there is no plan, and nothing if there is one."""
        if self._plan:
            return ""
        count = len(self._present)
        if count < (1 if self.started else self.required):
            return f"{self._last_loss}{count} of {self.required} workers are present"
        return f"{self._last_loss}the workers are loading their experts"

    def add(self, member: Member) -> None:
        with self._lock:
            if any(other.id == member.id for other in self._present):
                raise Unavailable(f"another worker is named {member.id}")
            self._present = tuple(sorted((*self._present, member), key=lambda one: one.id))
            self._replan()
        where = member.pid, member.host, member.device, member.link.kind
        log.info("%s joined: pid %d on %s, %s, over %s", member.id, *where)
        member.store.on_close(lambda: self._remove(member))

    def refresh(self, member: Member) -> None:
        """The heartbeat. A worker that does not answer is lost."""
        try:
            changed = member.refresh()
        except Unavailable as error:
            member.store.close(str(error))
            return
        if changed:
            with self._lock:
                self._replan()

    def close(self) -> None:
        self.closed = True
        for member in self._present:
            member.store.close("the router is stopping")

    def _remove(self, member: Member) -> None:
        with self._lock:
            self._present = tuple(other for other in self._present if other is not member)
            serving = self.is_serving(member)
            if serving:
                self._last_loss = f"{member.id} was lost ({member.store.reason}); "
            self.failovers += serving and not member.stats.draining
            self._replan()
        member.dismissed.set()
        if not self.closed:
            level, what = (logging.INFO, "left") if member.stats.draining else (logging.WARNING, "was lost")
            log.log(level, "%s (pid %d) %s: %s", member.id, member.pid, what, member.store.reason)

    def _replan(self) -> None:
        warm = [member for member in self._present if member.placed is not None]
        self.started = self.started or len(warm) >= self.required
        self._plan = plan = build_table(self.layers, warm) if warm and self.started else None
        if plan:
            counts = dict(zip(plan.members, plan.placed.sum(1).tolist(), strict=True))
            for member in warm:
                member.experts = counts.get(member, 0)
        for listener in self.listeners:
            listener()
