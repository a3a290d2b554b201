"""Serves generations, a step at a time: schedule, draft, prepare, execute, commit, deliver."""

import contextlib
import logging
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from queue import SimpleQueue

from expertd.models.moe import Experts
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.dispatch.failover import Failover
from expertd.router.engine.pacing import InterruptibleExperts, Pace, StepInterrupted
from expertd.router.engine.routed_experts import Route
from expertd.router.engine.scheduler import Scheduler
from expertd.router.engine.sequence import Chunk, EngineRequest, FinishReason, Sequence
from expertd.router.engine.step import ChunkOutput, PreparedStep, Runner, Speculation
from expertd.router.sampling.sampler import Score
from expertd.runtime.errors import DeviceFailed, ExpertdError, Unavailable, WorkerLost

log = logging.getLogger("expertd.router")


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


class _Prompt(list[int]):
    """Unlike a plain list, it can have weak references."""


class RequestStream:
    """One caller's open generations. `outputs` gets one list a step, and None once the client has left."""

    def __init__(self) -> None:
        self.outputs: SimpleQueue[list[EngineOutput] | None] = SimpleQueue()
        self.sequences: dict[int, Sequence] = {}
        self._prompts = weakref.WeakValueDictionary[int, _Prompt]()  # each group's latest, while it is in use

    def grouped(self, request: EngineRequest, group: int) -> EngineRequest:
        """Puts it in one of this caller's groups, in which the choices of a prompt share one list."""
        if not group:
            return request
        if (prompt := self._prompts.get(group)) is None or prompt != request.prompt:
            prompt = self._prompts[group] = _Prompt(request.prompt)
        return replace(request, prompt=prompt, group=(self, group))


@dataclass
class _Step:
    chunks: list[Chunk]
    execute: PreparedStep | None = None
    is_committed: bool = False  # ahead of its results
    is_decode: bool = True  # it has each sequence's last token, and any draft
    drafted: int = 0

    @property
    def tokens(self) -> int:
        return sum(end - start for _, start, end in self.chunks)


class Engine:
    """`start`, `cancel` and `leave` are for any thread, and take effect between steps."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        dispatcher: Dispatcher,
        wake: Callable[[], None] = lambda: None,
        pace: Pace | None = None,
        speculation: Speculation | None = None,
    ) -> None:
        """Without `pace`, no step's size depends on time."""
        self.scheduler, self._runner, self._wake = scheduler, runner, wake
        self._speculation = speculation
        self.steps = self.drafted_tokens = self.accepted_tokens = 0
        self._failover, self._layers, self._pace = Failover(dispatcher), len(dispatcher.shapes), pace
        self._arrivals: list[Hashable] = []  # the groups of the commands to start that are not applied yet
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._owners: dict[Sequence, tuple[RequestStream, int]] = {}
        self._compiling: set[Sequence] = set()  # kept from the scheduler until their grammar is ready
        self._next: _Step | None = None  # prepared ahead, or to be run again
        self._outputs: defaultdict[RequestStream, list[EngineOutput]] = defaultdict(list)

    @property
    def idle(self) -> bool:
        return len(self._owners) == len(self._compiling) and self._commands.empty()

    @property
    def is_warm(self) -> bool:
        return self._runner.is_warm

    @property
    def open(self) -> int:
        return len(self._owners)

    def start(self, client: RequestStream, id: int, request: EngineRequest) -> None:
        arrived = time.monotonic()
        self._arrivals.append(request.group)
        self._later(lambda: self._start(client, id, request, arrived))

    def cancel(self, client: RequestStream, id: int) -> None:
        self._later(lambda: self._cancel(client, id))

    def leave(self, client: RequestStream) -> None:
        self._later(lambda: self._leave(client))

    def step(self) -> None:
        self._apply_commands()
        if not self._next:
            self._deliver()
        if step := self._next or self._schedule():
            with self._drafting(step) as step:
                self._run(step)
        elif not self._runner.is_warm:
            self._warm_up()
        if not self._next or self._next.is_committed:  # or else they go once the next step is launched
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
        self._arrivals.clear()
        while not self._commands.empty():
            self._commands.get()()

    def _deliver(self) -> None:
        for client, outputs in self._outputs.items():
            client.outputs.put(outputs)
        self._outputs.clear()

    @property
    def _short_step(self) -> int | None:
        return self._pace.tokens if self._pace else None

    def _schedule(self) -> _Step | None:
        keep_short = bool(self._pace and self._pace.was_interrupted)
        chunks = self.scheduler.schedule(self._short_step, keep_short=keep_short)
        for sequence, _, _ in chunks:
            if sequence.queued_seconds is None:
                sequence.queued_seconds = time.monotonic() - sequence.arrived
        is_decode = all(chunk.sequence.pending == 1 for chunk in chunks)
        return _Step(chunks, is_decode=is_decode) if chunks else None

    @contextlib.contextmanager
    def _drafting(self, step: _Step) -> Iterator[_Step]:
        """Gives the step with its drafts, in place of any that was prepared ahead without them."""
        state, drafts = self.scheduler.state, self._drafts_for(step)
        if not drafts:
            yield step
            return
        self._deliver()
        chunks = [state.with_draft(chunk, drafts.get(chunk.sequence, [])) for chunk in step.chunks]
        try:
            yield _Step(chunks, drafted=sum(len(sequence.draft) for sequence in drafts))
        finally:
            for sequence in drafts:
                state.release_draft(sequence)

    def _drafts_for(self, step: _Step) -> Mapping[Sequence, list[int]]:
        if not self._speculation or not step.is_decode or step.is_committed:
            return {}
        most = self.scheduler.max_batch_tokens
        rows = min(most, self._short_step or most) - len(step.chunks)
        return self._speculation.drafts([chunk.sequence for chunk in step.chunks], rows)

    def _run(self, step: _Step) -> None:
        self._next, began = None, time.perf_counter()
        try:
            with self._failover.attempt() as experts:
                step.execute = step.execute or self._runner.prepare(step.chunks)
                results = step.execute(self._interruptible(experts, step), lambda: self._look_ahead(step))
                if self._speculation:
                    self._speculation.follow(step.chunks, results)
        except StepInterrupted:
            assert self._pace
            self._pace.note_interruption()
        except WorkerLost:
            self._next = step if step.is_committed else None  # or else the scheduler gives the same chunks
        except DeviceFailed:
            raise  # The front end takes its requests to another router.
        except Exception as error:
            if not isinstance(error, Unavailable):
                log.error("a step failed: %s", error, exc_info=not isinstance(error, ExpertdError))
            finish = FinishReason.UNAVAILABLE if isinstance(error, Unavailable) else FinishReason.FAILED
            self._next = step
            live = [chunk.sequence for chunk in step.chunks if chunk.sequence in self._owners]
            self._fail(live, finish, str(error) or type(error).__name__)
            self._next = None
        else:
            self._note(step, results, time.perf_counter() - began)
            for chunk, result in zip(step.chunks, results, strict=True):
                if chunk.sequence in self._owners:
                    self._commit(chunk, result, step)

    def _note(self, step: _Step, results: list[ChunkOutput], seconds: float) -> None:
        self.steps += 1
        self.drafted_tokens += step.drafted
        self.accepted_tokens += sum(len(result.accepted) for result in results)
        if self._pace:
            self._pace.note_step(step.tokens, seconds)
        if self._speculation:
            self._speculation.note_step(len(step.chunks) if step.is_decode else 0, step.drafted, seconds)

    def _interruptible(self, experts: Experts, step: _Step) -> Experts:
        """A lone request takes long steps, which give way to a newcomer."""
        pace = self._pace
        if not pace or pace.was_interrupted or step.tokens <= 2 * pace.tokens:
            return experts
        if not self._runner.can_interrupt(step.chunks):
            return experts
        groups = {chunk.sequence.group for chunk in step.chunks}
        return InterruptibleExperts(experts, self._layers, lambda: not groups.issuperset(self._arrivals[:]))

    def _look_ahead(self, step: _Step) -> None:
        """While the device works: delivers the last step's outputs, and prepares the next step.

        That takes this one's state as committed. If it fails all the same, it is run again before any other.
        """
        self._deliver()
        if step.is_committed or step.drafted:
            return
        step.is_committed = True
        for chunk in step.chunks:
            self.scheduler.state.commit(chunk)
        with contextlib.ExitStack() as stack:
            for chunk in step.chunks:
                stack.enter_context(chunk.sequence.with_next_token())
            if any(chunk.sequence.finish_reason for chunk in step.chunks):
                return
            if chunks := self.scheduler.schedule_decode(self._short_step):
                self._next = _Step(chunks, self._runner.prepare(chunks))

    def _warm_up(self) -> None:
        try:
            with contextlib.suppress(Unavailable), self._failover.attempt() as experts:
                self._runner.warm_up(experts)
        except DeviceFailed:
            raise
        except Exception:
            log.exception("a warm-up step failed")

    def _commit(self, chunk: Chunk, result: ChunkOutput, step: _Step) -> None:
        sequence = chunk.sequence
        sequence.prompt_routes += result.prompt_routes
        sequence.prompt_scores += result.prompt_scores
        for accepted in result.accepted:
            self._emit(sequence, accepted)
        if not result.finite:
            self.scheduler.state.withdraw(sequence)  # on a GPU, NaN spreads back within a tile
            self._fail([sequence], FinishReason.FAILED, "the model's logits for this request are not finite")
            return
        if result.sampled and result.sampled.error:
            self._fail([sequence], FinishReason.INVALID, result.sampled.error)
            return
        if not step.is_committed:
            rejected = len(sequence.draft) - len(result.accepted)
            self.scheduler.state.commit(chunk._replace(end=chunk.end - rejected))
        if sequence.pending == 0:
            self._emit(sequence, result)

    def _emit(self, sequence: Sequence, result: ChunkOutput) -> None:
        request = sequence.request
        client, id = self._owners[sequence]
        first = len(sequence.tokens) == len(request.prompt) + len(request.generated)
        if sampled := result.sampled:
            sequence.tokens.append(sampled.token)
        output = EngineOutput(
            id,
            sampled.token if sampled else None,
            sampled.score if sampled else None,
            prompt_scores=tuple(sequence.prompt_scores) if first else (),
            finish=sequence.finish_reason,
            cached_tokens=sequence.cached_tokens or 0,
            queued_seconds=(sequence.queued_seconds or 0.0) if first else 0.0,
            route=result.route,
            prompt_routes=tuple(sequence.prompt_routes) if first else (),
        )
        self._outputs[client].append(output)
        if sequence.finish_reason:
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

    def _start(self, client: RequestStream, id: int, request: EngineRequest, arrived: float) -> None:
        if id in client.sequences:
            self._fail(
                [client.sequences[id]], FinishReason.INVALID, f"id {id} was used for two open generations"
            )
            return
        sequence = client.sequences[id] = Sequence(request)
        sequence.arrived = arrived
        self._owners[sequence] = client, id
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
        self._drop_prepared()
        self.scheduler.add(sequence)
        if sequence.finish_reason and not sequence.unscored and not sequence.unrouted:
            self._emit(sequence, ChunkOutput())

    def _cancel(self, client: RequestStream, id: int) -> None:
        if sequence := client.sequences.pop(id, None):
            del self._owners[sequence]
            if sequence in self._compiling:
                self._compiling.remove(sequence)
            else:
                self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        self._drop_prepared()
        if self._next and any(chunk.sequence is sequence for chunk in self._next.chunks):
            self.scheduler.state.withdraw(sequence)  # the prefix cache has a step of it that never ended
        self.scheduler.remove(sequence)
        if not self.scheduler.running:
            self._next = None

    def _drop_prepared(self) -> None:
        if self._next and not self._next.is_committed:
            self._next = None

    def _leave(self, client: RequestStream) -> None:
        for id in list(client.sequences):
            self._cancel(client, id)
        client.outputs.put(None)
