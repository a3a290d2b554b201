"""A remote worker's membership, from its request to join until it leaves or is lost."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from expertd import rpc, wire
from expertd.addresses import Address, own_host_towards
from expertd.errors import ExpertdError
from expertd.links import meeting
from expertd.links.base import LinkError, Side
from expertd.models.checkpoint import Checkpoint
from expertd.router.member import Member
from expertd.router.members import Members
from expertd.router.remote import RemoteControl
from expertd.topology import Site, choose_link
from expertd.trust import Trust
from expertd_protos import model_pb2, router_pb2

log = logging.getLogger("expertd.router")
_HEARTBEAT_SECONDS = 0.5
_RESTING_SECONDS = 6.5  # between those of an idle router, unless the worker has news


@dataclass(frozen=True)
class Admission:
    router: str  # its id
    members: Members
    side: Side
    checkpoint: Checkpoint
    identity: model_pb2.Identity
    site: Site
    link: str
    trust: Trust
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
        name, site = request.name or request.address, Site(request.locality, request.gpu)
        kind = choose_link(self.link, self.site, site)
        with rpc.channel(address, self.trust) as channel:
            control = RemoteControl(channel, self.router, self.trust)
            mailbox = control.open_mailbox()
            try:
                link = meeting.connect(
                    kind, mailbox, self.side, own_host_towards(address), parcels=request.parcels
                )
                where = request.pid, request.host, request.device
                member = Member(name, *where, link, control, mailbox, site.processor)
                member.refresh()
                self.members.add(member)
                if kind != "nccl" and (site.gpu or self.site.gpu):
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
                mailbox.close("its membership ended")

    def watch(self, member: Member) -> None:
        """Returns when the worker has left or is lost."""
        round_trips, announces = member.round_trips, False  # an older worker sends no news
        while not member.mailbox.wait_closed(_HEARTBEAT_SECONDS):
            news, unused = member.mailbox.take("news"), member.round_trips == round_trips
            round_trips, announces = member.round_trips, announces or news
            resting = announces and not news and unused and self.is_idle() and member.state == "ready"
            if not resting or time.monotonic() > member.refreshed + _RESTING_SECONDS:
                self.members.refresh(member)
            if self._has_drained(member) and member.in_use.acquire(blocking=False):
                member.mailbox.close("it has drained")
                member.in_use.release()

    def _has_drained(self, member: Member) -> bool:
        """The last worker has nobody to hand over to, so it stays while there are requests."""
        alone = all(other.stats.draining for other in self.members.present())
        return member.stats.draining and (not self.members.is_serving(member) or (alone and self.is_idle()))
