"""Serves generations, a step at a time: schedule, run, record, deliver."""

import logging
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

from expertd.router.engine.scheduler import Chunk, Scheduler
from expertd.router.engine.sequence import FinishReason, GenerationRequest, Route, Score, Sequence
from expertd.router.sampling.sampler import ChunkOutput
from expertd.runtime.errors import ExpertdError, Unavailable, WorkerLost

log = logging.getLogger("expertd.router")
_MAX_REPEATS = 8  # a step that costs a worker each time must not go round for ever


@dataclass(frozen=True)
class EngineOutput:
    id: int
    token: int | None = None
    score: Score | None = None
    prompt_scores: tuple[Score, ...] = ()
    finish: FinishReason | None = None
    error: str = ""
    cached_tokens: int = 0
    queued_seconds: float = 0.0
    route: Route | None = None
    prompt_routes: tuple[Route, ...] = ()


class RequestStream:
    """One caller's open generations. `outputs` gets one list a step, and None once the client has left."""

    def __init__(self) -> None:
        self.outputs: SimpleQueue[list[EngineOutput] | None] = SimpleQueue()
        self.sequences: dict[int, Sequence] = {}


class Runner(Protocol):
    def run(self, chunks: list[Chunk]) -> list[ChunkOutput]:
        """After it has raised, it may be given the same chunks again."""


class Engine:
    """`start`, `cancel` and `leave` are for any thread, and take effect between steps."""

    def __init__(self, scheduler: Scheduler, runner: Runner, wake: Callable[[], None] = lambda: None) -> None:
        self.scheduler, self._runner, self._wake = scheduler, runner, wake
        self.steps = self._repeats = 0
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._owners: dict[Sequence, tuple[RequestStream, int]] = {}
        self._compiling: set[Sequence] = (
            set()
        )  # open, but kept from the scheduler until their grammar is ready
        self._outputs: defaultdict[RequestStream, list[EngineOutput]] = defaultdict(list)

    @property
    def idle(self) -> bool:
        return len(self._owners) == len(self._compiling) and self._commands.empty()

    @property
    def open(self) -> int:
        return len(self._owners)

    def start(self, client: RequestStream, id: int, request: GenerationRequest) -> None:
        arrived = time.monotonic()
        self._later(lambda: self._start(client, id, request, arrived))

    def cancel(self, client: RequestStream, id: int) -> None:
        self._later(lambda: self._cancel(client, id))

    def leave(self, client: RequestStream) -> None:
        self._later(lambda: self._leave(client))

    def step(self) -> None:
        self._apply_commands()
        if chunks := self.scheduler.schedule():
            self._run(chunks)
        self._deliver()

    def expire(self, arrived_by: float, reason: str) -> None:
        self._apply_commands()
        self._fail(
            [one for one in self._owners if one.arrived <= arrived_by], FinishReason.UNAVAILABLE, reason
        )
        self._deliver()

    def _later(self, command: Callable[[], None]) -> None:
        self._commands.put(command)
        self._wake()

    def _apply_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def _deliver(self) -> None:
        for client, outputs in self._outputs.items():
            client.outputs.put(outputs)
        self._outputs.clear()

    def _run(self, chunks: list[Chunk]) -> None:
        for sequence, _, _ in chunks:
            if sequence.queued_seconds is None:
                sequence.queued_seconds = time.monotonic() - sequence.arrived
        repeats, self._repeats = self._repeats, 0
        try:
            results = self._runner.run(chunks)
        except WorkerLost as error:
            if repeats < _MAX_REPEATS:  # nothing is recorded, so the next step does it again
                self._repeats = repeats + 1
            else:
                reason = f"one worker after another was lost on this step; the last: {error}"
                self._fail([chunk.sequence for chunk in chunks], FinishReason.UNAVAILABLE, reason)
        except Unavailable as error:
            self._fail([chunk.sequence for chunk in chunks], FinishReason.UNAVAILABLE, str(error))
        except Exception as error:
            log.error("a step failed: %s", error, exc_info=not isinstance(error, ExpertdError))
            self._fail(
                [chunk.sequence for chunk in chunks], FinishReason.FAILED, str(error) or type(error).__name__
            )
        else:
            self.steps += 1
            for chunk, result in zip(chunks, results, strict=True):
                self._record(chunk, result)

    def _record(self, chunk: Chunk, result: ChunkOutput) -> None:
        sequence = chunk.sequence
        if not result.finite:
            self.scheduler.blocks.withdraw(sequence.blocks)  # on a GPU, NaN spreads back within a tile
            self._fail([sequence], FinishReason.FAILED, "the model's logits for this request are not finite")
            return
        if result.error:
            self._fail([sequence], FinishReason.INVALID, result.error)
            return
        self.scheduler.record(chunk)
        sequence.prompt_routes += result.prompt_routes
        sequence.prompt_scores += result.prompt_scores
        if sequence.pending == 0:
            self._emit(sequence, result)

    def _emit(self, sequence: Sequence, result: ChunkOutput) -> None:
        request, (client, id) = sequence.request, self._owners[sequence]
        first = len(sequence.tokens) == len(request.prompt) + len(request.generated)
        if result.token is not None:
            sequence.tokens.append(result.token)
        output = EngineOutput(
            id,
            result.token,
            result.score,
            prompt_scores=tuple(sequence.prompt_scores) if first else (),
            finish=sequence.ending,
            cached_tokens=sequence.cached_tokens or 0,
            queued_seconds=(sequence.queued_seconds or 0.0) * first,
            route=result.route,
            prompt_routes=tuple(sequence.prompt_routes) if first else (),
        )
        self._outputs[client].append(output)
        if sequence.ending:
            self._cancel(client, id)

    def _fail(self, sequences: list[Sequence], finish: FinishReason, error: str) -> None:
        for sequence in sequences:
            client, id = self._owners[sequence]
            log.info(
                "a generation failed: %s",
                error,
                extra={"fields": {"request_id": sequence.request.request_id}},
            )
            self._outputs[client].append(EngineOutput(id, finish=finish, error=error))
            self._cancel(client, id)

    def _start(self, client: RequestStream, id: int, request: GenerationRequest, arrived: float) -> None:
        if id in client.sequences:
            self._fail(
                [client.sequences[id]], FinishReason.INVALID, f"id {id} was used for two open generations"
            )
            return
        sequence = client.sequences[id] = Sequence(request)
        sequence.arrived, self._owners[sequence] = arrived, (client, id)
        if request.grammar:
            self._compiling.add(sequence)
            waiting = weakref.ref(sequence)  # a grammar outlives its generations, and keeps its callbacks
            request.grammar.add_done_callback(
                lambda grammar: self._later(lambda: self._compiled(waiting(), grammar.exception()))
            )
        else:
            self._queue(sequence)

    def _compiled(self, sequence: Sequence | None, error: BaseException | None) -> None:
        if sequence is None or sequence not in self._compiling:  # it was cancelled meanwhile
            return
        if error:
            self._fail([sequence], FinishReason.INVALID, str(error))
        else:
            self._compiling.remove(sequence)
            self._queue(sequence)

    def _queue(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)
        if sequence.ending and not sequence.unscored and not sequence.unrouted:
            self._emit(sequence, ChunkOutput())

    def _cancel(self, client: RequestStream, id: int) -> None:
        if sequence := client.sequences.pop(id, None):
            del self._owners[sequence]
            if sequence in self._compiling:
                self._compiling.remove(sequence)
            else:
                self.scheduler.remove(sequence)

    def _leave(self, client: RequestStream) -> None:
        for id in list(client.sequences):
            self._cancel(client, id)
        client.outputs.put(None)
