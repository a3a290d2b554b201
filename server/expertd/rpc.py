"""gRPC servers and channels, set up the same way in every process."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from expertd.addresses import Address, bind
from expertd.errors import ExpertdError

_LARGEST_MESSAGE = 1 << 30
_REMINDER_SECONDS = 30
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
CHANNEL_OPTIONS = [
    *_COMMON,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]


def channel(address: Address) -> grpc.Channel:
    return grpc.insecure_channel(str(address), CHANNEL_OPTIONS)


def reason(error: Exception) -> str:
    """What went wrong, without gRPC's debugging detail."""
    details = getattr(error, "details", None)
    return str(details() if details else error) or type(error).__name__


class Waiting:
    """Says now and then why a router cannot be reached. At first that is normal, since it may be loading."""

    def __init__(self, log: logging.Logger, address: Address) -> None:
        self._log, self._address, self._next = log, address, 0.0

    def note(self, error: grpc.RpcError) -> None:
        """Raises if something else answers there, since waiting would not help."""
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            raise ExpertdError(f"{self._address} is not an expertd router") from error
        if time.monotonic() >= self._next:
            self._log.info("waiting for the router at %s: %s", self._address, reason(error))
            self._next = time.monotonic() + _REMINDER_SECONDS


class Server:
    """Binds at once, with health and reflection. Add the service to `grpc`, then start that."""

    def __init__(self, address: Address, service: str) -> None:
        # An open stream holds a thread. Threads are made only as they are needed.
        self.grpc = grpc.server(ThreadPoolExecutor(1024, "grpc"), options=_SERVER)
        self._service = service
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection(
            [service, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc
        )
        self.set_serving(False)
        with bind(address, listen=False) as reserved:  # names the cause, where gRPC would not
            self.address = Address(address.host, reserved.getsockname()[1])
            try:
                self.grpc.add_insecure_port(str(self.address))
            except RuntimeError as error:
                raise ExpertdError(f"cannot listen on {address}") from error

    def set_serving(self, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for name in ("", self._service):
            self._health.set(name, status.SERVING if serving else status.NOT_SERVING)

    def stop(self) -> None:
        self.grpc.stop(grace=None).wait()
