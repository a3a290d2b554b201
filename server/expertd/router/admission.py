"""A remote worker's membership, from its request to join until it is lost."""

import contextlib
from collections.abc import Iterator

from expertd import rpc, wire
from expertd.addresses import Address, own_host_towards
from expertd.errors import ExpertdError, Unavailable
from expertd.links import meeting
from expertd.links.base import Side
from expertd.models.checkpoint import Checkpoint
from expertd.router.member import Member
from expertd.router.members import Members
from expertd.router.remote import RemoteControl
from expertd.topology import Site, choose_link
from expertd_protos import router_pb2

_HEARTBEAT_SECONDS = 0.5


class Admission:
    def __init__(self, members: Members, side: Side, checkpoint: Checkpoint, site: Site, link: str) -> None:
        self._members, self._side, self._checkpoint = members, side, checkpoint
        self._site, self._link = site, link

    @contextlib.contextmanager
    def admit(self, request: router_pb2.JoinRequest) -> Iterator[Member]:
        """Raises ExpertdError for a worker that can never join."""
        self._checkpoint.check_unchanged()  # the fingerprint is only a sample
        if difference := wire.difference(wire.identity(self._checkpoint), request.identity):
            raise ExpertdError(difference)
        kind = choose_link(self._link, self._site, Site(request.locality, request.gpu))
        try:
            address = Address.parse(request.address)
        except ValueError as error:
            raise ExpertdError(f"the worker's address {error}") from error
        with rpc.channel(address) as channel:
            control = RemoteControl(channel)
            mailbox = control.open_mailbox()
            try:
                link = meeting.connect(kind, mailbox, self._side, own_host_towards(address))
                member = Member(
                    self._members.new_id(), request.pid, request.host, request.device, link, control, mailbox
                )
                self._members.add(member)
                yield member
            finally:
                mailbox.close("its membership ended")


def watch(member: Member) -> None:
    """Returns when the worker is lost."""
    while not member.mailbox.wait_closed(_HEARTBEAT_SECONDS):
        try:
            member.refresh()
        except Unavailable as error:
            member.mailbox.close(str(error))
