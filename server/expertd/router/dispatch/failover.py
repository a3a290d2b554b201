"""What a step does when it loses a worker. This holds the one retry limit, and the one wait for links."""

import contextlib
from collections.abc import Iterator
from functools import partial

from expertd.hardware.devices import check_device
from expertd.models.moe import Deferred, Experts, Pending
from expertd.router.cluster.member import Member
from expertd.router.dispatch.dispatcher import Dispatcher, PendingCall, loss_of
from expertd.runtime.errors import Unavailable, WorkerLost
from expertd_kernels import Array

MAX_LOSSES = 8  # in one step, so that rows which end every link they take are not retried forever


class Failover:
    """Runs one workload's steps, each inside `with failover.attempt() as experts`.

    A lost worker's part of a call is sent again at once, to those that are left. If none is left, or its
    replies were used before they were known to be whole, the block raises WorkerLost: commit nothing, and run
    the step again. Both count towards the step's limit, past which the block raises a plain Unavailable.
    A failure that has left the device unusable becomes DeviceFailed.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._losses = 0
        self._unconfirmed: dict[Member, Array] = {}  # whose replies may not have reached the device yet

    @contextlib.contextmanager
    def attempt(self) -> Iterator[Experts]:
        carried = 0  # to the next attempt at the same step
        try:
            try:
                yield self
            except Exception:
                check_device(self._dispatcher.kernels)
                raise
            finally:
                self._wait_for_links()
        except WorkerLost as error:
            carried = self._count(error)
            raise
        finally:
            self._losses = carried
            for member in self._dispatcher.membership.present():
                member.awaited = False

    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> Pending:
        pending = self._dispatcher.submit(layer, x, ids, weights)
        return Deferred(partial(self._result, pending)) if isinstance(pending, PendingCall) else pending

    def _result(self, pending: PendingCall, into: Array | None, scale: float) -> Array:
        while True:
            for member in pending.unanswered:
                if member.link.deferred:
                    self._unconfirmed[member] = pending.x
            try:
                return pending.result(into, scale)
            except WorkerLost as error:
                spoiled = any(member.store.reason for member in self._unconfirmed)  # earlier replies may be
                if spoiled or self._dispatcher.membership.unready_reason():
                    raise
                self._count(error)
            pending = pending.resend()

    def _count(self, loss: WorkerLost) -> int:
        self._losses += 1
        if self._losses > MAX_LOSSES:
            raise Unavailable(f"one worker after another was lost on this step; the last: {loss}") from loss
        return self._losses

    def _wait_for_links(self) -> None:
        """An aborted transfer leaves garbage, but only after its member's store has closed."""
        unconfirmed, self._unconfirmed = self._unconfirmed, {}
        if unconfirmed:
            self._dispatcher.kernels.download(
                next(iter(unconfirmed.values()))[:1, :1]
            )  # waits for the device
        for member in unconfirmed:
            if member.store.reason:
                raise loss_of(member)
