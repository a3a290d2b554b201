"""The front end's connection to one router. One gRPC call carries every generation."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, NoReturn, Protocol, TypeVar

import grpc

from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import RetryLog, describe_error, open_async_channel
from expertd.runtime.addresses import Address
from expertd.runtime.errors import Unavailable
from expertd_protos import layers_pb2, model_pb2, router_pb2, router_pb2_grpc

T = TypeVar("T")
log = logging.getLogger("expertd.api")
_RETRY_SECONDS = 0.2
_POLL_SECONDS = 1.0
_IDLE_POLL_SECONDS = 3.5  # for a router that is ready and has no work
_RPC_TIMEOUT = 3.0
_POLL_TIMEOUT = 5.0  # after which the router counts as lost


class Listener(Protocol[T]):
    async def register_model(
        self, model: model_pb2.Model, tokenizer: Callable[[], Awaitable[router_pb2.TokenizerFiles]]
    ) -> None:
        """Raises Unavailable if that router cannot be used."""

    def on_output(self, entry: T, output: router_pb2.Output) -> None: ...

    def on_state(self) -> None: ...

    def on_disconnect(self, entries: list[T], *, crashed: bool) -> None: ...


class Connection(Generic[T]):
    """T is the listener's record of a generation."""

    def __init__(self, address: Address, auth: ClusterAuth, listener: Listener[T]) -> None:
        self.address, self._auth, self._listener = address, auth, listener
        self.state: router_pb2.Cluster | None = None  # None while not connected
        self.registered = False  # true once the listener has accepted its model
        self.in_flight: dict[int, T] = {}
        self._external_load = 0  # requests of other front ends
        self._infer_calls = 0
        self._next_idle_poll = 0.0
        self._commands: asyncio.Queue[router_pb2.Command] = asyncio.Queue()
        self._ids = itertools.count(1)

    @property
    def load(self) -> int:
        return self._external_load + self._local_load

    @property
    def _local_load(self) -> int:
        return len(self.in_flight) + self._infer_calls

    def start(self, entry: T, generation: router_pb2.Generation) -> int:
        id = next(self._ids)
        self._next_idle_poll = 0.0
        self.in_flight[id] = entry
        self._commands.put_nowait(router_pb2.Command(id=id, start=generation))
        return id

    def cancel(self, id: int) -> None:
        if self.in_flight.pop(id, None):
            self._commands.put_nowait(router_pb2.Command(id=id, cancel=router_pb2.Cancel()))

    async def cluster(self, *, refresh: bool) -> router_pb2.Cluster:
        return await self._stub.GetCluster(
            router_pb2.GetClusterRequest(refresh=refresh), timeout=_RPC_TIMEOUT
        )

    async def census(self) -> router_pb2.Census:
        return await self._stub.GetCensus(router_pb2.GetCensusRequest(), timeout=_RPC_TIMEOUT)

    async def infer(self, request: bytes) -> layers_pb2.InferReply:
        """Raises ConnectionError if the router is lost meanwhile."""
        self._infer_calls = self._infer_calls + 1
        self._next_idle_poll = 0.0
        call = self._stub.Infer(request)  # type: ignore[arg-type]  # see _router_stub
        try:
            return await call
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ConnectionError from None  # closing a channel cancels its calls
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                raise ConnectionError from error
            raise
        finally:
            self._infer_calls -= 1

    async def stay_connected(self, retry_log: RetryLog) -> NoReturn:
        """Each attempt has a new channel, so that the router's name is resolved afresh."""
        while True:
            async with open_async_channel(self.address, self._auth) as channel:
                self._stub = self._auth.sign(_router_stub(channel))
                try:
                    await self._run_session(retry_log)
                    self._disconnect(crashed=False)
                except (grpc.aio.AioRpcError, Unavailable) as error:
                    if self.state is not None:
                        log.warning("lost the router at %s: %s", self.address, describe_error(error))
                    self._disconnect(crashed=True)
                    retry_log.note(self.address, error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _run_session(self, retry_log: RetryLog) -> None:
        """Serves one connection. Returns when the router shuts down gracefully."""
        model = await self._stub.GetModel(router_pb2.GetModelRequest(), timeout=_POLL_TIMEOUT)
        await self._listener.register_model(
            model, lambda: self._stub.GetTokenizer(router_pb2.GetTokenizerRequest())
        )
        self.registered = True
        retry_log.reached(self.address)
        self._commands = asyncio.Queue()
        await self._poll()
        log.info("serving %s from the router at %s", model.name, self.address)
        receiving = asyncio.create_task(self._receive())
        try:
            while not (await asyncio.wait([receiving], timeout=_POLL_SECONDS))[0]:
                if not self.load and time.monotonic() < self._next_idle_poll:
                    continue
                try:
                    await self._poll()
                except grpc.aio.AioRpcError as error:
                    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                        raise  # any other failure ends the stream too, which may yet have outputs
            receiving.result()
        finally:
            receiving.cancel()

    async def _poll(self) -> None:
        self.state = await self._stub.GetCluster(router_pb2.GetClusterRequest(), timeout=_POLL_TIMEOUT)
        self._external_load = max(self.state.router.running + self.state.router.waiting - self._local_load, 0)
        self._next_idle_poll = time.monotonic() + (_IDLE_POLL_SECONDS if self.state.ready else 0)
        self._listener.on_state()

    async def _receive(self) -> None:
        commands = self._commands

        async def outgoing() -> AsyncIterator[router_pb2.Command]:
            while True:
                yield await commands.get()

        async for step in self._stub.Generate(outgoing()):
            for output in step.outputs:
                if entry := (
                    self.in_flight.pop(output.id, None) if output.finish else self.in_flight.get(output.id)
                ):
                    self._listener.on_output(entry, output)

    def _disconnect(self, *, crashed: bool) -> None:
        self.registered = False
        if self.state is not None:
            entries = list(self.in_flight.values())
            self.state, self.in_flight = None, {}
            self._listener.on_disconnect(entries, crashed=crashed)


def _router_stub(channel: grpc.aio.Channel) -> "router_pb2_grpc.RouterAsyncStub":
    """Its `Infer` takes a serialised request, so that a large one need not also be kept as a message."""
    stub = router_pb2_grpc.RouterStub(channel)
    parse = layers_pb2.InferReply.FromString
    stub.Infer = channel.unary_unary("/expertd.v1.Router/Infer", response_deserializer=parse)
    return stub
