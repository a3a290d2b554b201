"""The gRPC server of inference.GRPCInferenceService."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

import grpc
from starlette.types import ASGIApp

from expertd.api import metrics
from expertd.api.gateway import translation
from expertd.api.gateway.route_calls import RouteCall, refusing
from expertd.api.http.byte_budget import BudgetShare, ByteBudget
from expertd.api.http.errors import ApiError, unexpected
from expertd.api.http.transport import MAX_TENSOR_BODY
from expertd.api.routes.oip import HEADER_LENGTH
from expertd.config.groups import HttpConfig
from expertd.runtime.addresses import Address, bind
from expertd.runtime.errors import ExpertdError
from expertd_protos import oip_pb2

_SERVICE = "inference.GRPCInferenceService"
_PASSED_ON = ("authorization", "x-api-key", "x-request-id")
_READ_SECONDS, _WAIT_SECONDS = 30, 60
_MAX_DETAILS = 500  # characters; they travel in a header, of which clients take 8 KiB
# gRPC tells a message's size only once it holds all of it. This is room for reading three of the largest.
_BUDGET = 4 * MAX_TENSOR_BODY
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_TENSOR_BODY),
    ("grpc.http2.bdp_probe", 0),  # or each call that waits to be read could send megabytes ahead
    ("grpc.max_allowed_incoming_connections", 2048),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 75_000),
    ("grpc.keepalive_time_ms", 30_000),
]


class GatewayServer:
    """Binds at once."""

    def __init__(self, app: ASGIApp, address: Address, config: HttpConfig) -> None:
        self._app, self._keyed = app, bool(config.api_key)
        # For messages that the app has not yet taken, and answers that their clients have not.
        self._budget = ByteBudget(_BUDGET, timeout=_WAIT_SECONDS, max_waiting=config.max_queue)
        methods = {
            "ServerLive": _GatewayCall.server_live,
            "ServerReady": _GatewayCall.server_ready,
            "ServerMetadata": _GatewayCall.server_metadata,
            "ModelReady": _GatewayCall.model_ready,
            "ModelMetadata": _GatewayCall.model_metadata,
            "ModelInfer": _GatewayCall.model_infer,
        }
        # A unary call is the same on the wire as a stream of one. A stream's message can stay unread until
        # the key has been checked and there is room for it.
        handlers: dict[str, Any] = {
            name: grpc.stream_stream_rpc_method_handler(functools.partial(self._handle, name, method))
            for name, method in methods.items()
        }
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_late_answer)
        self.grpc = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(_SERVICE, handlers)], options=_OPTIONS
        )
        with bind(address, listen=False) as reserved:  # names the cause, where gRPC would not
            self.address = Address(address.host, reserved.getsockname()[1])
            try:
                self.grpc.add_insecure_port(str(self.address))
            except RuntimeError as error:
                raise ExpertdError(f"cannot listen on {address}") from error

    async def _handle(
        self,
        name: str,
        method: "Callable[[_GatewayCall], Awaitable[bytes]]",
        _: object,
        context: "grpc.aio.ServicerContext[bytes, bytes]",
    ) -> None:
        with self._budget.share() as share:
            call = _GatewayCall(self._app, context, share, keyed=self._keyed)
            try:
                try:
                    response = await method(call)
                except ApiError as error:
                    error.__traceback__ = error.__context__ = None  # their frames hold the message
                    verb = "POST" if name == "ModelInfer" else "GET"
                    await call.ask(RouteCall(verb, f"/{_SERVICE}/{name}", call.headers), refusing(error))
            except _Refused as refused:
                context.set_code(_CODES.get(refused.status, grpc.StatusCode.INTERNAL))
                context.set_details(str(refused)[:_MAX_DETAILS])
            else:
                await context.write(response)


def _is_not_a_late_answer(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when it cannot send to a call that has just ended, which any client can cause."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


class _Refused(Exception):
    """An error that has been logged and counted, as an ApiError has not."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _GatewayCall:
    """One call. Each of the service's methods returns its response, encoded."""

    def __init__(
        self,
        app: ASGIApp,
        context: "grpc.aio.ServicerContext[bytes, bytes]",
        share: BudgetShare,
        *,
        keyed: bool,
    ) -> None:
        self._app, self._context, self._share, self._keyed = app, context, share, keyed
        metadata: Any = context.invocation_metadata() or ()
        self.headers: dict[str, str] = {name: value for name, value in metadata if name in _PASSED_ON}

    async def server_live(self) -> bytes:
        return oip_pb2.ServerLiveResponse(live=True).SerializeToString()

    async def server_ready(self) -> bytes:
        return await self._readiness("/v2/health/ready")

    async def server_metadata(self) -> bytes:
        await self._check_key()
        return oip_pb2.ServerMetadataResponse(name="expertd", version=version("expertd")).SerializeToString()

    async def model_ready(self) -> bytes:
        await self._check_key()
        return await self._readiness(await self._read_model_path() + "/ready")

    async def model_metadata(self) -> bytes:
        await self._check_key()
        answered = await self.ask(RouteCall("GET", await self._read_model_path(), self.headers))
        return translation.as_message(oip_pb2.ModelMetadataResponse, answered.json())

    async def model_infer(self) -> bytes:
        try:
            await self._check_key()
        except _Refused as refused:
            metrics.REQUESTS.labels(refused.status).inc()  # the app counts only POSTs
            raise
        answered = await self.ask(await self._read_inference())
        self._share.resize(sum(map(len, answered.parts)), force=True)
        length = int(answered.headers[HEADER_LENGTH])
        return await asyncio.to_thread(translation.infer_response, answered.parts, length)

    async def ask(self, call: RouteCall, app: ASGIApp | None = None) -> RouteCall:
        """Returns the call once it has been answered with 200."""
        await call.run(app or self._app)
        if request_id := call.headers.get("x-request-id"):
            self._context.set_trailing_metadata((("x-request-id", request_id),))
        if call.status != 200:
            raise _Refused(
                call.status, call.json()["error"] if call.status in _CODES else unexpected().message
            )
        return call

    async def _check_key(self) -> None:
        if self._keyed:
            await self.ask(RouteCall("GET", "/v2", self.headers))

    async def _readiness(self, path: str) -> bytes:
        try:
            await self.ask(RouteCall("GET", path, self.headers))
        except _Refused as refused:
            if refused.status not in (404, 503):
                raise
            return oip_pb2.ReadyResponse(ready=False).SerializeToString()
        return oip_pb2.ReadyResponse(ready=True).SerializeToString()

    async def _read_model_path(self) -> str:
        return translation.model_path(await self._read())

    async def _read_inference(self) -> RouteCall:
        """Only the call that this returns holds the message, which is freed once the app has taken it."""
        path, head, data = await asyncio.to_thread(translation.binary_request, await self._read())
        self._share.resize(max(self._share.size, sum(map(len, data))), force=True)
        headers = self.headers | {HEADER_LENGTH: str(len(head))}
        return RouteCall("POST", path, headers, [memoryview(head), *data], lambda: self._share.resize(0))

    async def _read(self) -> bytes:
        await self._share.acquire(MAX_TENSOR_BODY)
        try:
            async with asyncio.timeout(_READ_SECONDS):
                message = await self._context.read()
        except TimeoutError:
            raise ApiError(408, f"The message did not arrive within {_READ_SECONDS} s.") from None
        if not isinstance(message, bytes):
            problem = f"The call has no message, or one of more than {MAX_TENSOR_BODY >> 20} MiB."
            raise ApiError(400, problem, reason="no_message_or_too_large")
        self._share.resize(len(message))
        return message
