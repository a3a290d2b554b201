"""The all-to-all: dispatch each worker its rows, then collect and combine."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from expertd.links.base import LinkError
from expertd.router.cluster.member import Member
from expertd.router.cluster.membership import Membership
from expertd.runtime.errors import WorkerLost
from expertd_kernels import Array, ExpertShape, Kernels


@dataclass(slots=True)
class PendingCall:
    dispatcher: "Dispatcher"
    posted: list[Member]
    slots: Array
    weights: Array
    output_size: int
    began: float

    def result(self, into: Array | None = None, scale: float = 1.0) -> Array:
        """Raises WorkerLost once every reply that can come has been read."""
        kernels = self.dispatcher.kernels
        try:
            y = kernels.combine(self._collect(), self.slots, self.weights, self.output_size)
        finally:
            for member in self.posted:
                member.in_use.release()
        if into is None:
            return y
        kernels.add(into, y, scale)
        return into

    def _collect(self) -> list[Array]:
        parts = []
        failure: Exception | None = None
        for member in self.posted:  # all of them, or a sound link would be left with an unread reply
            member.awaited = True
            try:
                parts.append(member.link.collect())
            except LinkError as error:
                self.dispatcher.membership.lose(member, error)
                failure = loss_of(member)
            except Exception as error:
                failure = error
            member.awaited = member.link.deferred  # if so, until the step has ended
            member.count_round_trip(time.perf_counter() - self.began)
        if failure:
            raise failure
        return parts


@dataclass(frozen=True)
class Dispatcher:
    """It tries each call once. A step reaches it through `Failover`, which sends a failed call again."""

    kernels: Kernels
    shapes: Sequence[ExpertShape]
    membership: Membership

    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> PendingCall:
        members, _, owners, on_host = self.membership.table()
        shares, slots = self.kernels.split(x, ids, owners[layer], len(members), on_host)
        self.membership.calls += 1
        posted = []
        began = time.perf_counter()
        for member, share in zip(members[::-1], shares[::-1], strict=True):
            if len(share.x):
                posted.append(member)
                member.awaited = True
                member.in_use.acquire()
                try:
                    member.link.post(layer, share)
                except LinkError as error:
                    self.membership.lose(member, error)  # which aborts the link, so `result` reports it
                except Exception as error:  # such as a full device
                    self._abandon(posted, error)
                    raise
                member.awaited = member.link.deferred
        # The last to be posted is likely to end last, so a router that waits for it first wakes only once.
        return PendingCall(self, posted[::-1], slots, weights, self.shapes[layer].output_size, began)

    def _abandon(self, posted: list[Member], error: Exception) -> None:
        """No link may be left in the middle of a call."""
        for member in posted:
            if member.link.kind != "local":
                self.membership.lose(member, LinkError(f"a call could not be sent: {error}"))
            member.in_use.release()


def loss_of(member: Member) -> WorkerLost:
    return WorkerLost(f"{member.id} was lost ({member.store.reason})")
