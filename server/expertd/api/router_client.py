"""Load balancing and failover: each generation goes to the router with its prefix, or the least loaded.

It keeps each generation's tokens so far, so that another router, or a restarted one, can resume where the
last one stopped.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import grpc

from expertd.api import metrics
from expertd.api.affinity import PrefixAffinity
from expertd.api.connection import Connection
from expertd.api.generation.sampling_params import defaults_of
from expertd.api.generation.tokenizer import Tokenizer
from expertd.api.generation_stream import GenerationStream, InFlight
from expertd.api.http.errors import ApiError, unavailable
from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import RetryLog, describe_error
from expertd.runtime.addresses import Address
from expertd.runtime.errors import Unavailable
from expertd_protos import layers_pb2, model_pb2, router_pb2

T = TypeVar("T")
log = logging.getLogger("expertd.api")
_MAX_CRASHES = 3  # a generation that was open at this many may be their cause
_MAX_INFERENCES = 128  # at once, since each holds one of a router's threads
_POLL_SECONDS = 0.05
_ANY_NAME = "*"
_STATUSES = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.NOT_FOUND: 404}


class ServedModel(NamedTuple):
    model: model_pb2.Model
    tokenizer: Tokenizer
    names: Sequence[str]  # the names that a request may ask for
    defaults: Mapping[str, float]  # the default sampling params

    @property
    def name(self) -> str:
        return self.names[0]


class Overrides(NamedTuple):
    """Settings that override the model's own."""

    names: Sequence[str] = ()
    chat_template: str | None = None


def _rank(state: router_pb2.Cluster) -> tuple[bool, bool]:
    """A router that is ready sorts first, and then one that is not draining."""
    return not state.ready, state.router.draining


class RouterClient:
    def __init__(
        self, addresses: Sequence[Address], auth: ClusterAuth, timeout: float, overrides: Overrides
    ) -> None:
        """Without a router, a generation waits `timeout` seconds for one."""
        self.connections = [Connection[InFlight](address, auth, self) for address in addresses]
        self._timeout, self._overrides = timeout, overrides
        self._model: model_pb2.Model | None = None
        self._served: ServedModel | None = None
        self._waiting: dict[InFlight, None] = {}  # an ordered set
        self._affinity = PrefixAffinity[tuple[Address, str]]()
        self.batches = 0
        self._infer_slots = asyncio.Semaphore(_MAX_INFERENCES)
        self._registering = asyncio.Lock()

    async def stay_connected(self) -> None:
        retry_log = RetryLog(log, [connection.address for connection in self.connections])
        await asyncio.gather(*(connection.stay_connected(retry_log) for connection in self.connections))

    def model(self) -> model_pb2.Model:
        if self._model is None:
            raise self._no_router()
        return self._model

    def served(self, name: str | None) -> ServedModel:
        """A request may leave the model's name out. Any thread may call this."""
        self.model()
        if (served := self._served) is None:
            message = "This server has single layers and no language model; see /v2/models."
            raise ApiError(404, message, "model", "model_not_found")
        if name and name not in served.names and _ANY_NAME not in self._overrides.names:
            message = f"The model {name[:200]!r} does not exist; this server has {served.name!r}."
            raise ApiError(404, message, "model", "model_not_found")
        return served

    async def infer(self, request: bytes) -> layers_pb2.InferReply:
        """`request` is a serialised InferRequest."""
        async with self._infer_slots:
            return await self._infer(request)

    async def _infer(self, request: bytes) -> layers_pb2.InferReply:
        """The call is stateless, so it is retried if the router is lost."""
        identity = self.model().identity
        for _ in range(_MAX_CRASHES):
            connection = await self._next_connection()
            if self.model().identity != identity:
                raise unavailable("the router came back with another model")
            state = connection.state
            try:
                return await connection.infer(request)
            except ConnectionError:
                while connection.state is state:  # until the connection has noticed the loss
                    await asyncio.sleep(_POLL_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.ABORTED:
                    raise unavailable(describe_error(error)) from error
                raise ApiError(_STATUSES.get(error.code(), 500), describe_error(error)) from error
        raise unavailable(f"the router was lost {_MAX_CRASHES} times during this request")

    @contextlib.contextmanager
    def generate(
        self, generations: Iterator[router_pb2.Generation], count: int
    ) -> Iterator[GenerationStream]:
        """Cancels those that are still open when the block ends."""
        stream, is_batch = GenerationStream(generations, self), count > 1
        self.batches += int(is_batch)
        try:
            yield stream
        finally:
            self.batches -= int(is_batch)
            stream.close()

    def fail_all(self, reason: str) -> None:
        for entry in [
            *self._waiting,
            *(entry for one in self.connections for entry in one.in_flight.values()),
        ]:
            self._fail(entry, reason)

    async def clusters(self, *, refresh: bool) -> dict[Address, router_pb2.Cluster]:
        """Returns the cluster state from each router that answers."""
        return await self._query(self._connected(), lambda connection: connection.cluster(refresh=refresh))

    async def require_ready(self) -> None:
        """Asks one router after another, the likeliest first, so that a hung one seldom delays it."""
        failure = self._no_router()
        for connection in self._connected():
            try:
                (state,) = (await self._query([connection], lambda one: one.cluster(refresh=False))).values()
            except ApiError as error:
                failure = error
                continue
            if state.ready:
                return
            failure = unavailable(state.detail)
        raise failure

    async def census(self) -> router_pb2.Census:
        (census,) = (await self._query(self._connected()[:1], Connection.census)).values()
        return census

    # The connections' `Listener`.

    async def register_model(
        self, model: model_pb2.Model, tokenizer: Callable[[], Awaitable[router_pb2.TokenizerFiles]]
    ) -> None:
        async with self._registering:
            served = self._model
            if served and any(connection.registered for connection in self.connections):
                if served.identity != model.identity:
                    raise Unavailable(f"it serves {model.name}, which is not what the other routers serve")
                # Any router must be able to take over.
                model.max_model_len = min(model.max_model_len, served.max_model_len)
                if model.max_model_len == served.max_model_len:
                    return
            if served != model:
                files = (await tokenizer()).files
                fresh = await asyncio.to_thread(self._load, model, files) if files else None
                if served and served.identity != model.identity:
                    self.fail_all("the router came back with another model")
                self._served, self._model = fresh, model

    def _load(self, model: model_pb2.Model, files: Mapping[str, bytes]) -> ServedModel:
        names, template = self._overrides
        tokenizer = Tokenizer(files, model.max_model_len, template)
        defaults = defaults_of(files.get("generation_config.json"))
        return ServedModel(
            model, tokenizer, [one for one in names if one != _ANY_NAME] or [model.name], defaults
        )

    def on_output(self, entry: InFlight, output: router_pb2.Output) -> None:
        entry.generation.generated.append(output.token)
        # What is asked of the prompt comes with the first output.
        entry.generation.score_prompt = entry.generation.return_prompt_experts = False
        entry.stream.put(entry, output)

    def on_state(self) -> None:
        """Redispatches the generations that wait for a router, or are stuck at one that is not ready."""
        stuck = [one for one in self._connected() if one.state and not one.state.ready]
        if len(stuck) == len(self._connected()):
            stuck = []
        for entry in [*self._waiting, *(entry for one in stuck for entry in one.in_flight.values())]:
            self.abort(entry)
            self.dispatch(entry)

    def on_disconnect(self, entries: list[InFlight], *, crashed: bool) -> None:
        metrics.ROUTER_FAILOVERS.inc(crashed)
        for entry in entries:
            entry.crashes += crashed
            if entry.crashes == _MAX_CRASHES:
                self._fail(entry, f"the router was lost {_MAX_CRASHES} times during this request")
            else:
                metrics.RESUMED.inc()
                fields = {"request_id": entry.generation.request_id}
                log.info("resuming a generation", extra={"fields": fields})
                self.dispatch(entry)

    def _connected(self) -> list[Connection[InFlight]]:
        """Sorts the connected routers, best first."""
        states = {one: one.state for one in self.connections if one.state}
        return sorted(states, key=lambda one: (_rank(states[one]), one.load))

    def _choose(self, prompt: Sequence[int]) -> Connection[InFlight]:
        """Chooses among the connected routers of the best rank. There must be one."""
        if len(self.connections) == 1:
            return self.connections[0]
        states = {one: one.state for one in self.connections if one.state}
        best = min(map(_rank, states.values()))
        # A router has a new id after a restart, which empties its cache.
        usable = {
            (one.address, state.router.id): one for one, state in states.items() if _rank(state) == best
        }
        return usable[self._affinity.choose(prompt, {name: one.load for name, one in usable.items()})]

    async def _next_connection(self) -> Connection[InFlight]:
        deadline = time.monotonic() + self._timeout
        while not (connected := self._connected()):
            if time.monotonic() > deadline:
                raise unavailable(f"no router has answered for {self._timeout:g} s")
            await asyncio.sleep(_POLL_SECONDS)
        return connected[0]

    def dispatch(self, entry: InFlight) -> None:
        if self._connected():
            connection = self._choose(entry.generation.prompt)
            entry.assigned = connection, connection.start(entry, entry.generation)
        else:
            reason = f"no router has answered for {self._timeout:g} s"
            entry.deadline = asyncio.get_running_loop().call_later(self._timeout, self._fail, entry, reason)
            self._waiting[entry] = None

    def abort(self, entry: InFlight) -> None:
        self._waiting.pop(entry, None)
        if entry.deadline:
            entry.deadline.cancel()
        if entry.assigned:
            entry.assigned[0].cancel(entry.assigned[1])

    def _fail(self, entry: InFlight, reason: str) -> None:
        self.abort(entry)
        output = router_pb2.Output(finish=router_pb2.FINISH_UNAVAILABLE, error=reason)
        entry.stream.put(entry, output)

    async def _query(
        self,
        connections: Sequence[Connection[InFlight]],
        query: Callable[[Connection[InFlight]], Awaitable[T]],
    ) -> dict[Address, T]:
        """Raises if none answers."""
        answers = {}
        failure = self._no_router()
        replies = await asyncio.gather(*map(query, connections), return_exceptions=True)
        for connection, reply in zip(connections, replies, strict=True):
            if isinstance(reply, grpc.RpcError | grpc.aio.UsageError | asyncio.CancelledError):
                failure = unavailable(f"the router could not answer ({describe_error(reply)})")
            elif isinstance(reply, BaseException):
                raise reply
            else:
                answers[connection.address] = reply
        if not answers:
            raise failure
        return answers

    def _no_router(self) -> ApiError:
        addresses = " or ".join(str(one.address) for one in self.connections)
        return unavailable(f"waiting for the router at {addresses}")
