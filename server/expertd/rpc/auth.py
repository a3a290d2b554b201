"""How a cluster's processes authenticate each other: a shared token, and optionally TLS."""

import secrets
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc

from expertd.config.groups import AuthConfig
from expertd.runtime.addresses import Address
from expertd.runtime.errors import ExpertdError

Stub = TypeVar("Stub")
# Workers come and go at any address, so every process's certificate is checked against this one name.
CERTIFIED_NAME = "expertd"
_OPEN_TO_ALL = "/grpc.health.v1.Health/"


@dataclass(frozen=True)
class ClusterAuth:
    token: str | None = field(default=None, repr=False)
    cert: Path | None = None
    key: Path | None = None
    ca: Path | None = None  # by default, `cert` vouches for itself

    @classmethod
    def of(cls, config: AuthConfig) -> Self:
        return cls(config.cluster_token, config.cluster_cert, config.cluster_key, config.cluster_ca)

    def check_server(self, address: Address) -> None:
        """Raises unless a server may listen there."""
        if not self.token and not address.is_loopback():
            raise ExpertdError(
                f"{address} is not a loopback address, so it needs a cluster token: set "
                "EXPERTD_CLUSTER_TOKEN to one secret for all processes (`openssl rand -hex 16` makes one)"
            )
        if self.cert or self.key or self.ca:
            if not (self.cert and self.key):
                raise ExpertdError("a router or a worker needs both --cluster-cert and --cluster-key for TLS")
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.cert, self.key, password="")
            except ssl.SSLError as error:
                raise ExpertdError(
                    f"{self.cert} and {self.key} are not a PEM certificate and its unencrypted key"
                ) from error

    def server_credentials(self) -> grpc.ServerCredentials | None:
        if not (self.cert and self.key):
            return None
        return grpc.ssl_server_credentials([(self.key.read_bytes(), self.cert.read_bytes())])

    def channel_credentials(self) -> grpc.ChannelCredentials | None:
        if not (authority := self.ca or self.cert):
            return None
        try:
            ssl.create_default_context(cafile=authority)
        except ssl.SSLError as error:
            raise ExpertdError(f"{authority} is not a PEM certificate") from error
        return grpc.ssl_channel_credentials(authority.read_bytes())

    def interceptors(self) -> list["grpc.ServerInterceptor"]:
        return [_TokenCheck(self.token)] if self.token else []

    def sign(self, stub: Stub) -> Stub:
        """Makes each of its calls carry the token."""
        if self.token:
            metadata = (("authorization", f"Bearer {self.token}"),)
            vars(stub).update({name: partial(call, metadata=metadata) for name, call in vars(stub).items()})
        return stub


class _TokenCheck(grpc.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        shown = str(dict(details.invocation_metadata).get("authorization", ""))
        if details.method.startswith(_OPEN_TO_ALL) or secrets.compare_digest(shown.encode(), self._expected):
            return continuation(details)

        def refuse(requests: Any, context: grpc.ServicerContext) -> Any:
            problem = "the cluster token is wrong" if shown else "it needs the cluster token"
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{problem}; set EXPERTD_CLUSTER_TOKEN")

        return grpc.stream_stream_rpc_method_handler(refuse)
