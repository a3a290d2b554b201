"""Control of a worker in another process."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import grpc

from expertd.links import store_stream
from expertd.links.store import RendezvousStore
from expertd.rpc import wire
from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import describe_error
from expertd.rpc.stats import ExpertStats, WorkerStats
from expertd.runtime.errors import Superseded, Unavailable
from expertd.runtime.watchdog import Activity, moving
from expertd.weights.experts import ExpertId
from expertd_protos import worker_pb2, worker_pb2_grpc

T = TypeVar("T")
_HEARTBEAT_TIMEOUT = 3.0


class RemoteControl:
    """The heartbeat is also the deadline of `load` and `measure`: a lost worker's channel is closed."""

    def __init__(self, channel: grpc.Channel, router: str, auth: ClusterAuth) -> None:
        self._stub, self._router = auth.sign(worker_pb2_grpc.WorkerStub(channel)), router

    def open_store(self) -> RendezvousStore:
        store = RendezvousStore()
        store.put("router", self._router.encode())
        store_stream.receive(store, self._stub.OpenLink(store_stream.outgoing(store)))
        return store

    def load(self, experts: Sequence[ExpertId]) -> None:
        keys = [worker_pb2.ExpertId(layer=layer, expert=expert) for layer, expert in experts]
        _call(self._stub.Load, worker_pb2.LoadRequest(experts=keys, router=self._router))

    def measure(self) -> float:
        return _call(self._stub.Measure, worker_pb2.MeasureRequest()).expert_seconds

    def stats(self) -> WorkerStats:
        return wire.decode_stats(_call(self._stub.GetStats, worker_pb2.GetStatsRequest(), _HEARTBEAT_TIMEOUT))

    def experts(self) -> ExpertStats:
        stats = _call(self._stub.GetExpertStats, worker_pb2.GetExpertStatsRequest(), _HEARTBEAT_TIMEOUT)
        columns = list(stats.tiers), list(stats.rows), list(stats.loads), list(stats.placed)
        return ExpertStats(*columns, stats.placement)

    def activity(self) -> Activity:
        """A released worker does not tell, and a silent one is left to the heartbeat."""
        request = worker_pb2.GetActivityRequest(router=self._router)
        try:
            reply = _call(self._stub.GetActivity, request, _HEARTBEAT_TIMEOUT)
        except Unavailable:
            return moving()
        return Activity(reply.marks, reply.user_ticks, reply.system_ticks)


def _call(method: Callable[..., T], request: object, timeout: float | None = None) -> T:
    try:
        return method(request, timeout=timeout)
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise Unavailable(f"no heartbeat for {timeout:.0f} s") from error
        kind = Superseded if error.code() is grpc.StatusCode.ABORTED else Unavailable
        raise kind(describe_error(error)) from error
    except ValueError as error:  # the channel is closed
        raise Unavailable("its membership has ended") from error
