"""The front end's connection to its router. One gRPC call carries every generation.

It keeps each generation's tokens so far, so that a restarted router can go on where the last one stopped.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, TypeVar

import grpc

from expertd import rpc
from expertd.addresses import Address
from expertd.api.errors import unavailable
from expertd.api.tokenizer import Tokenizer
from expertd_protos import model_pb2, router_pb2, router_pb2_grpc

T = TypeVar("T")
log = logging.getLogger("expertd.api")
_RETRY_SECONDS, _CLUSTER_SECONDS = 0.2, 3.0
_MOST_CRASHES = 3  # a generation that was open at this many may be their cause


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


@dataclass
class _Open:
    call: Call
    generation: router_pb2.Generation  # with all that has been generated
    crashes: int = 0


class RouterClient:
    def __init__(self, address: Address, patience: float) -> None:
        """Without a router, a generation waits `patience` seconds for one."""
        self._address, self._patience = address, patience
        self._stub = router_pb2_grpc.RouterStub(grpc.aio.insecure_channel(str(address), rpc.CHANNEL_OPTIONS))
        self._served: Served | None = None
        self._commands: asyncio.Queue[router_pb2.Command] | None = None  # None while not connected
        self._open: dict[int, _Open] = {}
        self._ids = itertools.count(1)

    async def stay_connected(self) -> NoReturn:
        waiting = rpc.Waiting(log, self._address)
        while True:
            try:
                await self._learn_model()
                await self._receive()
            except grpc.aio.AioRpcError as error:
                waiting.note(error)
            if self._commands is not None:
                self._commands = None
                for id, entry in list(self._open.items()):
                    entry.crashes += 1
                    if entry.crashes == _MOST_CRASHES:
                        self._fail(id, f"the router was lost {_MOST_CRASHES} times during this request")
                    else:
                        self._send_later(id)
            await asyncio.sleep(_RETRY_SECONDS)

    def served(self) -> Served:
        if self._served is None:
            raise unavailable(f"waiting for the router at {self._address}")
        return self._served

    def fail_all(self, reason: str) -> None:
        for id in list(self._open):
            self._fail(id, reason)

    async def cluster(self, *, refresh: bool) -> router_pb2.Cluster:
        return await self._ask(self._stub.GetCluster, router_pb2.GetClusterRequest(refresh=refresh))

    async def census(self) -> router_pb2.Census:
        return await self._ask(self._stub.GetCensus, router_pb2.GetCensusRequest())

    @contextlib.contextmanager
    def generate(self, generations: Sequence[router_pb2.Generation]) -> Iterator[Call]:
        """Cancels those that are still open when the block ends."""
        ids = [next(self._ids) for _ in generations]
        call = Call(self, ids)
        for id, generation in zip(ids, generations, strict=True):
            self._open[id] = _Open(call, generation)
            if self._commands is None:
                self._send_later(id)
            else:
                self._commands.put_nowait(router_pb2.Command(id=id, start=generation))
        try:
            yield call
        finally:
            for id in ids:
                self.cancel(id)

    def cancel(self, id: int) -> None:
        if self._open.pop(id, None) and self._commands is not None:
            self._commands.put_nowait(router_pb2.Command(id=id, cancel=router_pb2.Cancel()))

    async def _ask(self, method: Callable[..., Awaitable[T]], request: object) -> T:
        self.served()
        try:
            return await method(request, timeout=_CLUSTER_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise unavailable(f"the router could not answer ({rpc.reason(error)})") from error

    def _fail(self, id: int, reason: str) -> None:
        output = router_pb2.Output(id=id, finish=router_pb2.FINISH_UNAVAILABLE, error=reason)
        self._open[id].call.outputs.put_nowait(output)
        self.cancel(id)

    def _send_later(self, id: int) -> None:
        """`_receive` will send it, if a router comes in time."""
        crashes = self._open[id].crashes

        def give_up() -> None:
            if self._commands is None and id in self._open and self._open[id].crashes == crashes:
                self._fail(id, f"no router has answered for {self._patience:g} s")

        asyncio.get_running_loop().call_later(self._patience, give_up)

    async def _learn_model(self) -> None:
        model = await self._stub.GetModel(router_pb2.GetModelRequest())
        if self._served is None or self._served.model != model:
            tokenizer = await self._stub.GetTokenizer(router_pb2.GetTokenizerRequest())
            if self._served and self._served.model.identity != model.identity:
                self.fail_all("the router came back with another model")
            self._served = Served(
                model, await asyncio.to_thread(Tokenizer, tokenizer.files, model.max_model_len)
            )
        log.info("serving %s from the router at %s", model.name, self._address)

    async def _receive(self) -> None:
        commands = self._commands = asyncio.Queue()
        for id, resumed in self._open.items():
            commands.put_nowait(router_pb2.Command(id=id, start=resumed.generation))

        async def outgoing() -> AsyncIterator[router_pb2.Command]:
            while True:
                yield await commands.get()

        async for step in self._stub.Generate(outgoing()):
            for output in step.outputs:
                if entry := (self._open.pop(output.id, None) if output.finish else self._open.get(output.id)):
                    entry.generation.generated.append(output.token)
                    entry.generation.score_prompt = False  # its scores come with the first output
                    entry.call.outputs.put_nowait(output)
