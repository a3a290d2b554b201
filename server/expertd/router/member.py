"""A worker as the router sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import grpc

from expertd.links.base import Computer, Link
from expertd.links.mailbox import Mailbox
from expertd.models.experts import ExpertId
from expertd_protos import router_pb2, worker_pb2, worker_pb2_grpc

HEARTBEAT_DEADLINE = 3.0


class Control(Protocol):
    def load(self, experts: Sequence[ExpertId]) -> None: ...

    def stats(self) -> worker_pb2.WorkerStats: ...


class LocalWorker(Control, Computer, Protocol):
    """A worker in the router's own process."""


class RemoteControl:
    def __init__(self, channel: grpc.Channel) -> None:
        self.stub = worker_pb2_grpc.WorkerStub(channel)

    def load(self, experts: Sequence[ExpertId]) -> None:
        keys = [worker_pb2.ExpertId(layer=layer, expert=expert) for layer, expert in experts]
        self.stub.Load(worker_pb2.LoadRequest(experts=keys))  # the heartbeat is its deadline

    def stats(self) -> worker_pb2.WorkerStats:
        return self.stub.GetStats(worker_pb2.GetStatsRequest(), timeout=HEARTBEAT_DEADLINE)


@dataclass(eq=False)
class Member:
    id: str
    pid: int
    host: str
    device: str
    link: Link
    control: Control
    mailbox: Mailbox  # closing it aborts the link and ends the membership
    state: str = "joined"
    experts: int = 0
    stats: worker_pb2.WorkerStats = field(default_factory=worker_pb2.WorkerStats)

    def refresh(self) -> None:
        self.stats = self.control.stats()

    def describe(self) -> router_pb2.WorkerState:
        return router_pb2.WorkerState(
            id=self.id,
            pid=self.pid,
            host=self.host,
            device=self.device,
            link=self.link.kind,
            state=self.state,
            experts=self.experts,
            stats=self.stats,
        )
