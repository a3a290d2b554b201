"""The front end's connection to its router. One gRPC call carries every generation."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn, TypeVar

import grpc

from expertd import rpc
from expertd.addresses import Address
from expertd.api.errors import unavailable
from expertd.api.tokenizer import Tokenizer
from expertd.errors import ExpertdError
from expertd_protos import model_pb2, router_pb2, router_pb2_grpc

T = TypeVar("T")
log = logging.getLogger("expertd.api")
_RETRY_SECONDS, _CLUSTER_SECONDS = 0.2, 3.0


class Served(NamedTuple):
    model: model_pb2.Model
    tokenizer: Tokenizer


class Call:
    """One request's generations. It yields each output with its generation's index, until all have ended."""

    def __init__(self, client: "RouterClient", ids: list[int]) -> None:
        self.outputs: asyncio.Queue[router_pb2.Output] = asyncio.Queue()
        self._client, self._ids = client, ids
        self._open = {id: index for index, id in enumerate(ids)}

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> tuple[int, router_pb2.Output]:
        while self._open:
            output = await self.outputs.get()
            if output.id in self._open:
                return self._open.pop(output.id) if output.finish else self._open[output.id], output
        raise StopAsyncIteration

    def cancel(self, index: int) -> None:
        self._open.pop(self._ids[index], None)
        self._client.cancel(self._ids[index])


class RouterClient:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._stub = router_pb2_grpc.RouterStub(grpc.aio.insecure_channel(str(address), rpc.CHANNEL_OPTIONS))
        self._served: Served | None = None
        self._commands: asyncio.Queue[router_pb2.Command] | None = None  # None while not connected
        self._calls: dict[int, Call] = {}
        self._ids = itertools.count(1)

    async def stay_connected(self) -> NoReturn:
        waiting = rpc.Waiting(log, self._address)
        while True:
            try:
                await self._learn_model()
                await self._receive()
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                    raise ExpertdError(f"{self._address} is not an expertd router") from error
                waiting.note(error)
            calls, self._calls, self._commands = self._calls, {}, None
            for id, call in calls.items():
                lost = router_pb2.Output(
                    id=id, finish=router_pb2.FINISH_UNAVAILABLE, error="the router was lost"
                )
                call.outputs.put_nowait(lost)
            await asyncio.sleep(_RETRY_SECONDS)

    def served(self) -> Served:
        if self._served is None or self._commands is None:
            raise unavailable(f"waiting for the router at {self._address}")
        return self._served

    async def cluster(self, *, refresh: bool) -> router_pb2.Cluster:
        return await self._ask(self._stub.GetCluster, router_pb2.GetClusterRequest(refresh=refresh))

    async def census(self) -> router_pb2.Census:
        return await self._ask(self._stub.GetCensus, router_pb2.GetCensusRequest())

    @contextlib.contextmanager
    def generate(self, generations: Sequence[router_pb2.Generation]) -> Iterator[Call]:
        """Cancels those that are still open when the block ends."""
        self.served()
        ids = [next(self._ids) for _ in generations]
        call = Call(self, ids)
        for id, generation in zip(ids, generations, strict=True):
            self._calls[id] = call
            self._send(router_pb2.Command(id=id, start=generation))
        try:
            yield call
        finally:
            for id in ids:
                self.cancel(id)

    def cancel(self, id: int) -> None:
        if self._calls.pop(id, None):
            self._send(router_pb2.Command(id=id, cancel=router_pb2.Cancel()))

    async def _ask(self, method: Callable[..., Awaitable[T]], request: object) -> T:
        self.served()
        try:
            return await method(request, timeout=_CLUSTER_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise unavailable(f"the router could not answer ({rpc.reason(error)})") from error

    def _send(self, command: router_pb2.Command) -> None:
        assert self._commands is not None
        self._commands.put_nowait(command)

    async def _learn_model(self) -> None:
        model = await self._stub.GetModel(router_pb2.GetModelRequest())
        if self._served is None or self._served.model != model:
            tokenizer = await self._stub.GetTokenizer(router_pb2.GetTokenizerRequest())
            self._served = Served(
                model, await asyncio.to_thread(Tokenizer, tokenizer.files, model.max_model_len)
            )
        log.info("serving %s from the router at %s", model.name, self._address)

    async def _receive(self) -> None:
        commands = self._commands = asyncio.Queue()

        async def outgoing() -> AsyncIterator[router_pb2.Command]:
            while True:
                yield await commands.get()

        async for step in self._stub.Generate(outgoing()):
            for output in step.outputs:
                if call := (
                    self._calls.pop(output.id, None) if output.finish else self._calls.get(output.id)
                ):
                    call.outputs.put_nowait(output)
