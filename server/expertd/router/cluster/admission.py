"""A remote worker's membership, from its request to join until it leaves or is lost."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from expertd.hardware.topology import Location, choose_link
from expertd.links import rendezvous
from expertd.links.base import Endpoint, LinkError
from expertd.router.cluster.member import Member
from expertd.router.cluster.membership import Membership
from expertd.router.cluster.remote import RemoteControl
from expertd.rpc import wire
from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import open_channel
from expertd.runtime.addresses import Address, own_host_towards
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from expertd_protos import model_pb2, router_pb2

log = logging.getLogger("expertd.router")
_HEARTBEAT_SECONDS = 0.5
_IDLE_POLL_SECONDS = 6.5  # between an idle router's heartbeats


def is_heartbeat_due(member: Member, now: float, *, active: bool) -> bool:
    """`active` means that the worker has news, or that it or the router has had work since the last look."""
    return active or member.state != "ready" or now > member.refreshed + _IDLE_POLL_SECONDS


@dataclass(frozen=True)
class Admission:
    router: str  # its id
    membership: Membership
    endpoint: Endpoint
    checkpoint: Checkpoint
    identity: model_pb2.Identity
    location: Location
    link: str
    auth: ClusterAuth
    is_idle: Callable[[], bool]

    @contextlib.contextmanager
    def admit(self, request: router_pb2.JoinRequest) -> Iterator[Member]:
        """Raises Unavailable or LinkError for a worker that may try again, and ExpertdError for any other."""
        self.checkpoint.check_unchanged()  # the fingerprint is only a sample
        if difference := wire.difference(self.identity, request.identity):
            raise ExpertdError(difference)
        try:
            address = Address.parse(request.address)
        except ValueError as error:
            raise ExpertdError(f"the worker's address {error}") from error
        name, location = (
            request.name or request.address,
            Location(request.locality, request.gpu, frozenset(request.cores)),
        )
        kind = choose_link(self.link, self.location, location)
        with open_channel(address, self.auth) as channel:
            control = RemoteControl(channel, self.router, self.auth)
            store = control.open_store()
            try:
                link = rendezvous.connect(kind, store, self.endpoint, own_host_towards(address))
                where = request.pid, request.host, request.device
                competes = location.competes_with(self.location)
                member = Member(name, *where, link, control, store, location.processor, competes)
                member.refresh()
                self.membership.add(member)
                if kind != "nccl" and (location.gpu or self.location.gpu):
                    log.warning(
                        "%s on %s has a %s link, not nccl, so its rows pass through the host",
                        name,
                        request.device,
                        kind,
                    )
                yield member
            except RuntimeError as error:  # torch's, for a peer that vanishes
                raise LinkError(str(error)) from error
            finally:
                store.close("its membership ended")

    def watch(self, member: Member) -> None:
        """Sends heartbeats. Returns when the worker has left or is lost."""
        round_trips = member.round_trips
        while not member.store.wait_closed(_HEARTBEAT_SECONDS):
            active = member.store.take("news") or member.round_trips != round_trips or not self.is_idle()
            round_trips = member.round_trips
            if is_heartbeat_due(member, time.monotonic(), active=active):
                self.membership.refresh(member)
            if self._has_drained(member) and member.in_use.acquire(blocking=False):
                member.store.close("it has drained")
                member.in_use.release()

    def _has_drained(self, member: Member) -> bool:
        """The last worker has nobody to hand over to, so it stays while there are requests."""
        alone = all(other.stats.draining for other in self.membership.present())
        return member.stats.draining and (
            not self.membership.is_serving(member) or (alone and self.is_idle())
        )
