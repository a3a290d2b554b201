"""The loop that serves requests: schedule, run, record, deliver."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NoReturn

from expertd.errors import ExpertdError, Unavailable, WorkerLost
from expertd.router.runner import Result, Runner
from expertd.router.scheduler import Chunk, Scheduler
from expertd.router.sequence import Finish, Request, Score, Sequence

log = logging.getLogger("expertd.router")


@dataclass(frozen=True)
class Output:
    id: int
    token: int | None = None
    score: Score | None = None
    prompt_scores: tuple[Score, ...] = ()
    finish: Finish | None = None
    error: str = ""
    cached_tokens: int = 0


class Client:
    """One caller's open generations. `outputs` gets one list a step, and None once the client has left."""

    def __init__(self) -> None:
        self.outputs: SimpleQueue[list[Output] | None] = SimpleQueue()
        self.sequences: dict[int, Sequence] = {}


class Engine:
    """`start`, `cancel`, `leave` and `stop` may be called from any thread, and take effect between steps."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler, self._runner = scheduler, runner
        self.steps = 0
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._owners: dict[Sequence, tuple[Client, int]] = {}
        self._outputs: defaultdict[Client, list[Output]] = defaultdict(list)

    def start(self, client: Client, id: int, request: Request) -> None:
        self._commands.put(lambda: self._start(client, id, request))

    def cancel(self, client: Client, id: int) -> None:
        self._commands.put(lambda: self._cancel(client, id))

    def leave(self, client: Client) -> None:
        self._commands.put(lambda: self._leave(client))

    def stop(self, reason: str) -> None:
        """Makes `run` raise."""

        def fail() -> None:
            raise ExpertdError(reason)

        self._commands.put(fail)

    def run(self) -> NoReturn:
        while True:
            self.step()

    def step(self) -> None:
        """Waits for a command if there is nothing to do."""
        if not self._owners:
            self._commands.get()()
        while not self._commands.empty():
            self._commands.get()()
        if chunks := self.scheduler.schedule():
            self._run(chunks)
        for client, outputs in self._outputs.items():
            client.outputs.put(outputs)
        self._outputs.clear()

    def _run(self, chunks: list[Chunk]) -> None:
        try:
            results = self._runner.run(chunks)
        except WorkerLost:
            pass  # seen only at the step's end. Nothing is recorded, so the next step does it again.
        except Unavailable as error:
            self._fail(list(self._owners), Finish.UNAVAILABLE, str(error))
        except Exception as error:
            log.error("a step failed: %s", error, exc_info=not isinstance(error, ExpertdError))
            self._fail(
                [chunk.sequence for chunk in chunks], Finish.FAILED, str(error) or type(error).__name__
            )
        else:
            self.steps += 1
            for chunk, result in zip(chunks, results, strict=True):
                self._record(chunk, result)

    def _record(self, chunk: Chunk, result: Result) -> None:
        sequence = chunk.sequence
        if not result.finite:
            self.scheduler.blocks.withdraw(sequence.blocks)  # on a GPU, NaN spreads back within a tile
            self._fail([sequence], Finish.FAILED, "the model's logits for this request are not finite")
            return
        self.scheduler.record(chunk)
        sequence.prompt_scores += result.prompt_scores
        if sequence.pending == 0:
            self._emit(sequence, result)

    def _emit(self, sequence: Sequence, result: Result) -> None:
        request, (client, id) = sequence.request, self._owners[sequence]
        first = len(sequence.tokens) == len(request.prompt) + len(request.generated)
        if result.token is not None:
            sequence.tokens.append(result.token)
        scores = tuple(sequence.prompt_scores) if first else ()
        cached = sequence.cached_tokens or 0
        self._outputs[client].append(
            Output(id, result.token, result.score, scores, sequence.ending, "", cached)
        )
        if sequence.ending:
            self._cancel(client, id)

    def _fail(self, sequences: list[Sequence], finish: Finish, error: str) -> None:
        for client, id in [self._owners[sequence] for sequence in sequences]:
            self._outputs[client].append(Output(id, finish=finish, error=error))
            self._cancel(client, id)

    def _start(self, client: Client, id: int, request: Request) -> None:
        if id in client.sequences:
            self._fail([client.sequences[id]], Finish.INVALID, f"id {id} was used for two open generations")
            return
        sequence = client.sequences[id] = Sequence(request)
        self._owners[sequence] = client, id
        self.scheduler.add(sequence)
        if sequence.ending and not sequence.unscored:
            self._emit(sequence, Result())

    def _cancel(self, client: Client, id: int) -> None:
        if sequence := client.sequences.pop(id, None):
            del self._owners[sequence]
            self.scheduler.remove(sequence)

    def _leave(self, client: Client) -> None:
        for id in list(client.sequences):
            self._cancel(client, id)
        client.outputs.put(None)
