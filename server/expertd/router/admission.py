"""A remote worker's membership, from its request to join until it is lost."""

import contextlib
from collections.abc import Iterator

import grpc

from expertd import host, rpc, wire
from expertd.addresses import Address, own_host_towards
from expertd.errors import ExpertdError
from expertd.links import meeting
from expertd.links.base import Side
from expertd.links.mailbox import Mailbox
from expertd.router.member import HEARTBEAT_DEADLINE, Member, RemoteControl
from expertd.router.members import Members
from expertd_protos import model_pb2, router_pb2

_HEARTBEAT_SECONDS = 0.5


def choose_link(asked: str, same_host: bool) -> str:
    if asked == "auto":
        return "shm" if same_host else "gloo"
    if asked == "shm" and not same_host:
        raise ExpertdError("shm needs one host and one network namespace; start the router with --link auto")
    return asked


class Admission:
    def __init__(self, members: Members, side: Side, identity: model_pb2.Identity, link: str) -> None:
        self._members, self._side, self._identity, self._link = members, side, identity, link

    @contextlib.contextmanager
    def admit(self, request: router_pb2.JoinRequest) -> Iterator[Member]:
        """Raises ExpertdError for a worker that can never join."""
        if difference := wire.difference(self._identity, request.identity):
            raise ExpertdError(difference)
        kind = choose_link(self._link, request.locality == host.locality())
        try:
            address = Address.parse(request.address)
        except ValueError as error:
            raise ExpertdError(f"the worker's address {error}") from error
        mailbox = Mailbox()
        with rpc.channel(address) as channel:
            try:
                control = RemoteControl(channel)
                mailbox.receive(control.stub.OpenLink(mailbox.outgoing()))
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
        except grpc.RpcError as error:
            silent = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            member.mailbox.close(
                f"no heartbeat for {HEARTBEAT_DEADLINE:.0f} s" if silent else rpc.reason(error)
            )
