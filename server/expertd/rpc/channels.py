"""gRPC channels, set up the same way in every process."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from expertd.rpc import grpc_private
from expertd.rpc.auth import CERTIFIED_NAME, ClusterAuth
from expertd.runtime.addresses import Address
from expertd.runtime.errors import ExpertdError

_MAX_MESSAGE = 1 << 30
_REMINDER_SECONDS, _PROBE_SECONDS = 30, 5
_REFUSALS = {
    grpc.StatusCode.UNIMPLEMENTED: "{} is not an expertd router",
    grpc.StatusCode.UNAUTHENTICATED: "the router at {} refuses: {}",
    grpc.StatusCode.FAILED_PRECONDITION: "cannot join {}: {}",
}
COMMON_OPTIONS = [
    ("grpc.max_send_message_length", _MAX_MESSAGE),
    ("grpc.max_receive_message_length", _MAX_MESSAGE),
    # Pings end the calls of a peer that is frozen or cut off.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_OPTIONS = [
    *COMMON_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
_SECURE_OPTIONS = [*_OPTIONS, ("grpc.ssl_target_name_override", CERTIFIED_NAME)]
grpc_private.poll_signals_rarely()


def open_channel(address: Address, auth: ClusterAuth) -> grpc.Channel:
    if credentials := auth.channel_credentials():
        return grpc.secure_channel(_target(address), credentials, _SECURE_OPTIONS)
    return grpc.insecure_channel(_target(address), _OPTIONS)


def open_async_channel(address: Address, auth: ClusterAuth) -> grpc.aio.Channel:
    if credentials := auth.channel_credentials():
        return grpc.aio.secure_channel(_target(address), credentials, _SECURE_OPTIONS)
    return grpc.aio.insecure_channel(_target(address), _OPTIONS)


def _target(address: Address) -> str:
    return f"dns:///{address}"  # or a host named `unix` or `dns` would be taken for a scheme


def describe_error(error: BaseException) -> str:
    """What went wrong, without gRPC's debugging detail."""
    details = getattr(error, "details", None)
    return str(details() if details else error) or type(error).__name__


class RetryLog:
    """Says now and then why a router cannot be used. At first that is normal, since it may be loading."""

    def __init__(self, log: logging.Logger, routers: Sequence[Address]) -> None:
        self._log, self._next = log, dict.fromkeys(routers, 0.0)
        self._refusing: set[Address] = set()

    def reached(self, router: Address) -> None:
        self._next[router] = 0.0
        self._refusing.discard(router)

    def note(self, router: Address, error: Exception) -> None:
        """Raises once every router refuses, since waiting would not help. One alone stops nothing."""
        code = error.code() if isinstance(error, grpc.RpcError) else None
        if code not in _REFUSALS:
            self._refusing.discard(router)
            level, problem = logging.INFO, f"waiting for the router at {router}: {describe_error(error)}"
        else:
            if router not in self._refusing:
                self._next[router] = 0.0
            self._refusing.add(router)
            level, problem = logging.WARNING, _REFUSALS[code].format(router, describe_error(error))
            if self._refusing == self._next.keys():
                raise ExpertdError(problem) from error
        if time.monotonic() >= self._next[router]:
            self._log.log(level, "%s", problem)
            self._next[router] = time.monotonic() + _REMINDER_SECONDS


def check_health(address: Address, auth: ClusterAuth, service: str) -> None:
    """Raises unless a router or a worker answers there that it is serving."""
    with open_channel(address, auth) as opened:
        try:
            request = health_pb2.HealthCheckRequest(service=service)
            stub: Any = health_pb2_grpc.HealthStub(opened)  # its type stubs lack the methods
            reply = stub.Check(request, timeout=_PROBE_SECONDS)
        except grpc.RpcError as error:
            raise ExpertdError(f"{address} does not answer: {describe_error(error)}") from error
    if reply.status != reply.SERVING:
        raise ExpertdError(f"{address} is not ready")
