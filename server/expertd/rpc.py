"""gRPC servers and channels, set up the same way in every process."""

import logging
import time
import urllib.parse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import grpc._common
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from expertd.addresses import Address, bind
from expertd.errors import ExpertdError
from expertd.trust import CERTIFIED_NAME, Trust

# The health service by this name is SERVING for as long as the process answers.
LIVE = "live"
_LARGEST_MESSAGE = 1 << 30
_REMINDER_SECONDS, _PROBE_SECONDS = 30, 5
_REFUSALS = {
    grpc.StatusCode.UNIMPLEMENTED: "{} is not an expertd router",
    grpc.StatusCode.UNAUTHENTICATED: "the router at {} refuses: {}",
    grpc.StatusCode.FAILED_PRECONDITION: "cannot join {}: {}",
}
_COMMON = [
    ("grpc.max_send_message_length", _LARGEST_MESSAGE),
    ("grpc.max_receive_message_length", _LARGEST_MESSAGE),
    # Pings end the calls of a peer that is frozen or cut off.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER = [*_COMMON, ("grpc.so_reuseport", 0), ("grpc.http2.max_ping_strikes", 0)]
_CHANNEL = [
    *_COMMON,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
_SECURE_CHANNEL = [*_CHANNEL, ("grpc.ssl_target_name_override", CERTIFIED_NAME)]
# A thread that waits on a stream wakes this often to look for signals, by default ten times a second.
# That is private, but nothing else depends on it: messages wake the thread themselves.
grpc._common.MAXIMUM_WAIT_TIMEOUT = 5.0


def channel(address: Address, trust: Trust) -> grpc.Channel:
    if credentials := trust.channel_credentials():
        return grpc.secure_channel(_target(address), credentials, _SECURE_CHANNEL)
    return grpc.insecure_channel(_target(address), _CHANNEL)


def async_channel(address: Address, trust: Trust) -> grpc.aio.Channel:
    if credentials := trust.channel_credentials():
        return grpc.aio.secure_channel(_target(address), credentials, _SECURE_CHANNEL)
    return grpc.aio.insecure_channel(_target(address), _CHANNEL)


def _target(address: Address) -> str:
    return f"dns:///{address}"  # or a host named `unix` or `dns` would be taken for a scheme


def peer_of(context: grpc.ServicerContext) -> Address:
    return Address.parse(urllib.parse.unquote(context.peer()).partition(":")[2])


def reason(error: BaseException) -> str:
    """What went wrong, without gRPC's debugging detail."""
    details = getattr(error, "details", None)
    return str(details() if details else error) or type(error).__name__


class Waiting:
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
            level, problem = logging.INFO, f"waiting for the router at {router}: {reason(error)}"
        else:
            if router not in self._refusing:
                self._next[router] = 0.0
            self._refusing.add(router)
            level, problem = logging.WARNING, _REFUSALS[code].format(router, reason(error))
            if self._refusing == self._next.keys():
                raise ExpertdError(problem) from error
        if time.monotonic() >= self._next[router]:
            self._log.log(level, "%s", problem)
            self._next[router] = time.monotonic() + _REMINDER_SECONDS


class Server:
    """Binds at once, with health and reflection. Add the service to `grpc`, then start that."""

    def __init__(self, address: Address, service: str, trust: Trust) -> None:
        trust.check_server(address)
        # An open stream holds a thread. Threads are made only as they are needed.
        self.grpc = grpc.server(
            ThreadPoolExecutor(1024, "grpc"), interceptors=trust.guards(), options=_SERVER
        )
        self._service = service
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection(
            [service, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc
        )
        self._health.set(LIVE, health_pb2.HealthCheckResponse.SERVING)
        self.set_serving(False)
        with bind(address, listen=False) as reserved:  # names the cause, where gRPC would not
            self.address = Address(address.host, reserved.getsockname()[1])
            try:
                if credentials := trust.server_credentials():
                    self.grpc.add_secure_port(str(self.address), credentials)
                else:
                    self.grpc.add_insecure_port(str(self.address))
            except RuntimeError as error:
                raise ExpertdError(f"cannot listen on {address}") from error

    def set_serving(self, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for name in ("", self._service):
            self._health.set(name, status.SERVING if serving else status.NOT_SERVING)

    def stop(self, grace: float | None = None) -> None:
        self.grpc.stop(grace).wait()


def check_health(address: Address, trust: Trust, service: str) -> None:
    """Raises unless a router or a worker answers there that it is serving."""
    with channel(address, trust) as opened:
        try:
            request = health_pb2.HealthCheckRequest(service=service)
            stub: Any = health_pb2_grpc.HealthStub(opened)  # its type stubs lack the methods
            reply = stub.Check(request, timeout=_PROBE_SECONDS)
        except grpc.RpcError as error:
            raise ExpertdError(f"{address} does not answer: {reason(error)}") from error
    if reply.status != reply.SERVING:
        raise ExpertdError(f"{address} is not ready")
