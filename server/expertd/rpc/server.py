"""The gRPC server of a router or a worker."""

import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import COMMON_OPTIONS
from expertd.runtime import ports
from expertd.runtime.addresses import Address, bind
from expertd.runtime.errors import ExpertdError

# The health service by this name is SERVING for as long as the process answers.
LIVE = "live"
_OPTIONS = [*COMMON_OPTIONS, ("grpc.so_reuseport", 0), ("grpc.http2.max_ping_strikes", 0)]


class RpcServer:
    """Binds at once, with health and reflection. Add the service to `grpc`, then start that."""

    def __init__(self, address: Address, service: str, auth: ClusterAuth) -> None:
        auth.check_server(address)
        # An open stream holds a thread. Threads are made only as they are needed.
        self.grpc = grpc.server(
            ThreadPoolExecutor(1024, "grpc"), interceptors=auth.interceptors(), options=_OPTIONS
        )
        self._service = service
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection(
            [service, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc
        )
        self._health.set(LIVE, health_pb2.HealthCheckResponse.SERVING)
        self.set_serving(False)
        if address.port or not ports.is_restricted():
            self.address = self._listen(address, auth)
        else:
            self.address = ports.listen_in_range(address.host, lambda one: self._listen(one, auth))

    def _listen(self, address: Address, auth: ClusterAuth) -> Address:
        with bind(address, listen=False) as reserved:  # names the cause, where gRPC would not
            bound = Address(address.host, reserved.getsockname()[1])
            try:
                if credentials := auth.server_credentials():
                    self.grpc.add_secure_port(str(bound), credentials)
                else:
                    self.grpc.add_insecure_port(str(bound))
            except RuntimeError as error:
                raise ExpertdError(f"cannot listen on {address}") from error
        return bound

    def set_serving(self, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for name in ("", self._service):
            self._health.set(name, status.SERVING if serving else status.NOT_SERVING)

    def stop(self, grace: float | None = None) -> None:
        self.grpc.stop(grace).wait()


def peer_of(context: grpc.ServicerContext) -> Address:
    return Address.parse(urllib.parse.unquote(context.peer()).partition(":")[2])
