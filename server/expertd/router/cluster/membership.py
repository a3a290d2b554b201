"""Which workers a router has, and the routing table that follows from them."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from weakref import WeakKeyDictionary

from expertd.links.base import LinkError
from expertd.router.cluster.member import Member
from expertd.router.cluster.table import RoutingTable, build_table
from expertd.router.placement.quotas import Speed
from expertd.runtime.errors import Unavailable, WorkerLost

log = logging.getLogger("expertd.router")
# A worker that ends a link says why over gRPC, a moment later.
_REASON_SECONDS = 1.0


class Membership:
    """Serving starts once `required` workers are warm, and goes on while any is left."""

    def __init__(self, layers: Sequence[int], required: int) -> None:
        """`layers` has each one's number of experts."""
        self.layers, self.required = layers, required
        self.started = self.closed = False
        self.failovers = 0
        self.calls = 0  # to the experts, as a sign of a step's progress
        self.listeners: list[Callable[[], None]] = []  # hear of each change, and must not block
        self._present: tuple[Member, ...] = ()
        self._speeds: WeakKeyDictionary[Member, Speed] = WeakKeyDictionary()
        self._table: RoutingTable | None = None
        self._last_loss = ""
        self._lock = threading.Lock()

    def present(self) -> tuple[Member, ...]:
        """The members, in the order of their ids."""
        return self._present

    def table(self) -> RoutingTable:
        if table := self._table:
            return table
        raise WorkerLost(self.unready_reason())

    @property
    def current_table(self) -> RoutingTable | None:
        return self._table

    def is_serving(self, member: Member) -> bool:
        table = self._table
        return table is not None and member in table.members

    def experts_on(self, member: Member) -> int:
        """How many experts it is sent rows for, or is loading."""
        table = self._table
        if table is None or member.placed is None:
            return member.loading
        return int(table.placed[table.members.index(member)].sum()) if member in table.members else 0

    def speed_of(self, member: Member) -> Speed | None:
        """Its speed as placement takes it, once it has been compared with others."""
        return self._speeds.get(member)

    def set_speeds(self, speeds: Mapping[Member, Speed]) -> None:
        self._speeds.update(speeds)

    def unready_reason(self) -> str:
        """Why there is no routing table, and nothing if there is one."""
        if self._table:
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
            self._rebuild_table()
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
                self._rebuild_table()

    def lose(self, member: Member, error: LinkError) -> None:
        """Drops a worker whose link has failed, for its own reason if it gives one."""
        member.store.wait_closed(_REASON_SECONDS)
        self.drop(member, str(error))

    def drop(self, member: Member, reason: str) -> None:
        """When this returns, the routing table no longer has it."""
        member.store.close(reason)
        member.link.abort()
        self._remove(member)  # another thread may have closed the store, and not yet come this far

    def close(self) -> None:
        self.closed = True
        for member in self._present:
            member.store.close("the router is stopping")

    def _remove(self, member: Member) -> None:
        with self._lock:
            if member not in self._present:
                return
            self._present = tuple(other for other in self._present if other is not member)
            if self.is_serving(member):
                self._last_loss = f"{member.id} was lost ({member.store.reason}); "
                if not member.stats.draining:
                    self.failovers += 1
            self._rebuild_table()
        if not self.closed:
            level, what = (logging.INFO, "left") if member.stats.draining else (logging.WARNING, "was lost")
            log.log(level, "%s (pid %d) %s: %s", member.id, member.pid, what, member.store.reason)

    def _rebuild_table(self) -> None:
        warm = [member for member in self._present if member.placed is not None]
        self.started = self.started or len(warm) >= self.required
        self._table = build_table(self.layers, warm, self._speeds) if warm and self.started else None
        for listener in self.listeners:
            listener()
