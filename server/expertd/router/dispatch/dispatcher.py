"""The all-to-all: dispatch each worker its rows, then collect and add their sums."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from expertd.links.base import DeviceRows, LinkError, by_token, sum_on_device
from expertd.links.local import LocalLink
from expertd.models.moe import Deferred, added
from expertd.router.cluster.member import Member
from expertd.router.cluster.membership import Membership
from expertd.runtime.errors import WorkerLost
from expertd_kernels import AnyShare, Array, ExpertShape, Host, Kernels, WeightedShare
from expertd_kernels.fixed_point import FixedPoint, fixed_point_for

Reply: TypeAlias = Host | DeviceRows


@dataclass(slots=True)
class PendingCall:
    dispatcher: "Dispatcher"
    layer: int
    x: Array
    top_k: int
    replies: list[Reply]
    unanswered: dict[Member, WeightedShare]
    began: float

    def result(self, into: Array | None = None, scale: float = 1.0) -> Array:
        """Raises WorkerLost once every reply that can come has been read."""
        posted = list(self.unanswered)
        try:
            self._collect(posted)
            y = self._sum()
        finally:
            for member in posted:
                member.in_use.release()
        return added(self.dispatcher.kernels, y, into, scale)

    def resend(self) -> "PendingCall":
        """After a loss, it sends the lost workers' pairs again, and keeps the others' replies."""
        shares, upload, shape = (
            self.unanswered.values(),
            self.dispatcher.kernels.upload,
            (len(self.x), self.top_k),
        )
        tokens = np.concatenate([share.tokens for share in shares])
        ids = by_token(tokens, np.concatenate([share.pairs[1] for share in shares]), shape, -1)
        weights = by_token(tokens, np.concatenate([share.weights for share in shares]), shape, 0)
        return self.dispatcher.post(self.layer, self.x, upload(ids), upload(weights), self.replies)

    def _collect(self, posted: list[Member]) -> None:
        failure: Exception | None = None
        for member in posted:  # all of them, or a sound link would be left with an unread reply
            member.awaited = True
            try:
                self.replies.append(member.link.collect())
                del self.unanswered[member]
            except LinkError as error:
                self.dispatcher.membership.lose(member, error)
                failure = loss_of(member)
            except Exception as error:
                failure = error
            member.awaited = member.link.deferred  # if so, until the step has ended
            member.count_round_trip(time.perf_counter() - self.began)
        if failure:  # The next post will overwrite the terms.
            self.replies = [one if isinstance(one, DeviceRows) else one.copy() for one in self.replies]
            raise failure

    def _sum(self) -> Array:
        dispatcher, tokens = self.dispatcher, len(self.x)
        kernels, width = dispatcher.kernels, dispatcher.shapes[self.layer].output_size
        terms = [reply for reply in self.replies if not isinstance(reply, DeviceRows)]
        if len(terms) == len(self.replies):
            return kernels.upload(dispatcher.fixed_point.total(terms, tokens, width))
        on_device = [reply for reply in self.replies if isinstance(reply, DeviceRows)]
        y = sum_on_device(kernels, on_device, (tokens, self.top_k), width)
        return y + kernels.upload(dispatcher.fixed_point.total(terms, tokens, width)) if terms else y


@dataclass(frozen=True)
class Dispatcher:
    """It tries each call once. A step reaches it through `Failover`, which sends a failed call again."""

    kernels: Kernels
    shapes: Sequence[ExpertShape]
    membership: Membership
    narrow: bool = False  # whether rows go out in 16 bits

    @cached_property
    def fixed_point(self) -> FixedPoint:
        return fixed_point_for(self.kernels)

    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> PendingCall | Deferred:
        if not self.kernels.host_weights:
            members, _, owners, _ = self.membership.table()
            if len(members) == 1 and isinstance(members[0].link, LocalLink):
                (share,), slots = self.kernels.split(x, ids, owners[layer], 1)
                return Deferred(partial(self._compute_alone, members[0], layer, share, slots, weights))
        return self.post(layer, x, ids, weights, [])

    def post(self, layer: int, x: Array, ids: Array, weights: Array, replies: list[Reply]) -> PendingCall:
        members, _, owners, on_host = self.membership.table()
        shares = self.kernels.deal(x, ids, weights, owners[layer], len(members), on_host)
        self.membership.calls += 1
        wanted = {member: share for member, share in zip(members, shares, strict=True) if len(share.x)}
        posted = []
        began = time.perf_counter()
        # The last to be posted is likely to end last, so a router that waits for it first wakes only once.
        for member in reversed(wanted):
            posted.append(member)
            member.awaited = True
            member.in_use.acquire()
            try:
                member.link.post(layer, wanted[member], self.narrow)
            except LinkError as error:
                self.membership.lose(member, error)  # which aborts the link, so `result` reports it
            except Exception as error:  # such as a full device
                self._abandon(posted, error)
                raise
            member.awaited = member.link.deferred
        return PendingCall(self, layer, x, ids.shape[1], replies, wanted, began)

    def _compute_alone(
        self,
        own: Member,
        layer: int,
        share: AnyShare,
        slots: Array,
        weights: Array,
        into: Array | None,
        scale: float,
    ) -> Array:
        """A GPU with no other worker need not show the host its pairs."""
        assert isinstance(own.link, LocalLink)
        self.membership.calls += 1
        own.awaited, began = True, time.perf_counter()
        with own.in_use:
            parts = [own.link.executor.compute(layer, share)] if len(share.x) else []
        own.awaited = False
        own.count_round_trip(time.perf_counter() - began)
        y = self.kernels.combine(parts, slots, weights, self.shapes[layer].output_size)
        return added(self.kernels, y, into, scale)

    def _abandon(self, posted: list[Member], error: Exception) -> None:
        """No link may be left in the middle of a call."""
        for member in posted:
            if member.link.kind != "local":
                self.membership.drop(member, f"a call could not be sent: {error}")
            member.in_use.release()


def loss_of(member: Member) -> WorkerLost:
    return WorkerLost(f"{member.id} was lost ({member.store.reason})")
