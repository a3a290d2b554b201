"""Control of a worker in another process."""

from collections.abc import Sequence

import grpc

from expertd import rpc, wire
from expertd.errors import Unavailable
from expertd.links import letters
from expertd.links.mailbox import Mailbox
from expertd.models.experts import ExpertId
from expertd.stats import ExpertStats, WorkerStats
from expertd_protos import worker_pb2, worker_pb2_grpc

_HEARTBEAT_DEADLINE = 3.0


class RemoteControl:
    def __init__(self, channel: grpc.Channel) -> None:
        self._stub = worker_pb2_grpc.WorkerStub(channel)

    def open_mailbox(self) -> Mailbox:
        mailbox = Mailbox()
        letters.receive(mailbox, self._stub.OpenLink(letters.outgoing(mailbox)))
        return mailbox

    def load(self, experts: Sequence[ExpertId]) -> None:
        keys = [worker_pb2.ExpertId(layer=layer, expert=expert) for layer, expert in experts]
        try:
            self._stub.Load(worker_pb2.LoadRequest(experts=keys))  # the heartbeat is its deadline
        except grpc.RpcError as error:
            raise Unavailable(rpc.reason(error)) from error

    def stats(self) -> WorkerStats:
        try:
            return wire.decode_stats(
                self._stub.GetStats(worker_pb2.GetStatsRequest(), timeout=_HEARTBEAT_DEADLINE)
            )
        except grpc.RpcError as error:
            silent = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            raise Unavailable(
                f"no heartbeat for {_HEARTBEAT_DEADLINE:.0f} s" if silent else rpc.reason(error)
            ) from error

    def experts(self) -> ExpertStats:
        try:
            stats = self._stub.GetExpertStats(worker_pb2.GetExpertStatsRequest(), timeout=_HEARTBEAT_DEADLINE)
        except grpc.RpcError as error:
            raise Unavailable(rpc.reason(error)) from error
        return ExpertStats(list(stats.tiers), list(stats.rows), list(stats.loads))
