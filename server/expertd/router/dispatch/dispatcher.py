"""The all-to-all: post each worker its rows, then collect and combine."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from expertd.links.base import LinkError
from expertd.router.cluster.member import Member
from expertd.router.cluster.membership import Membership
from expertd.runtime.errors import Unavailable, WorkerLost
from expertd_kernels import Array, ExpertShape, Kernels

_MAX_RESENDS = 8  # rows that end every link they take must not go round for ever


@dataclass(slots=True)
class PendingCall:
    kernels: Kernels
    posted: list[Member]
    slots: Array
    weights: Array
    output_size: int
    began: float = 0.0

    def result(self) -> Array:
        try:
            return self.kernels.combine(self._collect(), self.slots, self.weights, self.output_size)
        finally:
            for member in self.posted:
                member.in_use.release()

    def _collect(self) -> list[Array]:
        parts = []
        failure: Exception | None = None
        for member in self.posted:  # all of them, or a sound link would be left with an unread reply
            try:
                parts.append(member.link.collect())
            except LinkError as error:
                member.lose(error)
                failure = _loss(member)
            except Exception as error:
                failure = error
            member.round_trips += 1
            member.round_trip_seconds += time.perf_counter() - self.began
        if failure:
            raise failure
        return parts


class Resending:
    """A call that keeps its rows, and sends them again when a worker is lost under it."""

    def __init__(self, post: Callable[[], PendingCall]) -> None:
        self._post, self._call = post, post()

    def result(self) -> Array:
        for _ in range(_MAX_RESENDS):
            try:
                return self._call.result()
            except WorkerLost:
                self._call = self._post()
        try:
            return self._call.result()
        except WorkerLost as error:
            raise Unavailable(
                f"one worker after another was lost on these rows; the last: {error}"
            ) from error


class Dispatcher:
    def __init__(self, kernels: Kernels, shapes: Sequence[ExpertShape], members: Membership) -> None:
        self.kernels, self.shapes, self._members = kernels, shapes, members
        self._unconfirmed: dict[Member, Array] = {}

    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> Resending:
        return Resending(lambda: self._post(layer, x, ids, weights))

    def confirm(self) -> None:
        """An aborted transfer leaves garbage, but only after its member's store has closed."""
        unconfirmed, self._unconfirmed = self._unconfirmed, {}
        if unconfirmed:
            self.kernels.download(next(iter(unconfirmed.values()))[:1])  # waits for all that is queued
        for member in unconfirmed:
            if member.store.reason:
                raise _loss(member)

    def _post(self, layer: int, x: Array, ids: Array, weights: Array) -> PendingCall:
        members, _, owners, on_host = self._members.plan()
        shares, slots = self.kernels.split(x, ids, owners[layer], len(members), on_host)
        posted, began = [], time.perf_counter()
        for member, share in zip(members[::-1], shares[::-1], strict=True):
            if len(share.x):
                posted.append(member)
                member.in_use.acquire()
                if member.link.deferred:
                    self._unconfirmed[member] = weights
                try:
                    member.link.post(layer, share)
                except LinkError as error:
                    member.lose(error)  # which aborts the link, so `result` reports it
                except Exception as error:  # such as a full device. No link may be left in mid-call.
                    for other in posted:
                        if other.link.kind != "local":
                            other.lose(LinkError(f"a call could not be sent: {error}"))
                        other.in_use.release()
                    raise
        # The last to be posted is likely to end last, so a router that waits for it first wakes only once.
        return PendingCall(self.kernels, posted[::-1], slots, weights, self.shapes[layer].output_size, began)


def _loss(member: Member) -> WorkerLost:
    return WorkerLost(f"{member.id} was lost ({member.store.reason})")
