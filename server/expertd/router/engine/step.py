"""The contract between the engine and a runner: prepare a step, then execute it."""

import math
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Several
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

from expertd.models.moe import Experts
from expertd.router.engine.routed_experts import Route, RouteRecorder
from expertd.router.engine.sequence import Chunk, Sequence
from expertd.router.sampling.sampler import Sampled, Sampler, SamplingRow, Score
from expertd_kernels import Array

# Logits for a whole prompt would take far more memory than the rest of a step.
_SCORED_ROWS = 96


class StepLimits(NamedTuple):
    """The largest step that a runner can be given."""

    tokens: int
    sequences: int
    context: int


class ChunkInput(NamedTuple):
    """What one chunk wants of a forward pass. Its ranges are rows of that pass."""

    rows: range
    scored_rows: range  # whose logits score the prompt's `next_tokens`
    next_tokens: list[int]
    top_logprobs: int
    routed_rows: range  # of the prompt, whose experts are to be reported
    sampling: list[SamplingRow]  # for the last token and each of the draft's; none in mid-prompt
    draft: list[int]
    return_experts: bool  # of the rows that are sampled

    @classmethod
    def of(cls, chunk: Chunk, first_row: int) -> Self:
        sequence, start, end = chunk
        shift = first_row - start

        def rows_of(positions: range) -> range:
            return range(positions.start + shift, min(positions.stop, end) + shift)

        scored = rows_of(sequence.unscored)
        sampled = end >= len(sequence.tokens) and not sequence.finish_reason
        return cls(
            rows=range(first_row, end + shift),
            scored_rows=scored,
            next_tokens=[sequence.tokens[row - shift + 1] for row in scored],
            top_logprobs=sequence.request.logprobs or 0,
            routed_rows=rows_of(sequence.unrouted),
            sampling=list(map(sequence.sampling, range(len(sequence.draft) + 1))) if sampled else [],
            draft=sequence.draft,
            return_experts=sampled and sequence.request.return_experts,
        )

    @property
    def sampled_rows(self) -> range:
        return range(self.rows.stop - len(self.sampling), self.rows.stop)

    @property
    def wants_routes(self) -> bool:
        return self.return_experts or bool(self.routed_rows)


@dataclass(slots=True)
class ChunkOutput:
    prompt_scores: list[Score] = field(default_factory=list)
    sampled: Sampled | None = None
    prompt_routes: list[Route] = field(default_factory=list)
    route: Route | None = None
    accepted: list["ChunkOutput"] = field(default_factory=list)  # the draft's tokens before `sampled`
    hidden: Array | None = None  # of the chunk's rows, from the eager native runner

    @property
    def finite(self) -> bool:
        if self.sampled and self.sampled.token == -1:
            return False
        return not any(math.isnan(score.logprob) for score in self.prompt_scores)


class PreparedStep(Protocol):
    def __call__(self, experts: Experts, meanwhile: Callable[[], None], /) -> list[ChunkOutput]:
        """Runs the model on its caches, and samples. It can run again, until another step has run.

        If it has time to spare while a device works, it calls `meanwhile`. Penalties and grammars read their
        sequence's tokens after that.
        """


class Runner(Protocol):
    """A step changes nothing that counts until the state manager commits it."""

    def prepare(self, chunks: list[Chunk]) -> PreparedStep:
        """Copies all but the tokens out of the step's sequences. It disturbs no step that is running."""

    def can_interrupt(self, chunks: list[Chunk]) -> bool:
        """Whether their step may be broken off between layers, at no cost but its own work."""
        return False

    @property
    def is_warm(self) -> bool:
        return True

    def warm_up(self, experts: Experts) -> None:
        """Does a little of what later steps would have to do first. It is called until `is_warm`."""
        return


class Speculation(Protocol):
    """Chooses the drafts that steps verify."""

    def drafts(self, sequences: list[Sequence], rows: int) -> Mapping[Sequence, list[int]]:
        """For a decode step with so many rows to spare. No draft has an end token, or reaches the length."""

    def follow(self, chunks: list[Chunk], outputs: list[ChunkOutput]) -> None:
        """Is the last part of every step's execution, and is repeated with it."""

    def note_step(self, sequences: int, drafted: int, seconds: float) -> None:
        """`sequences` is 0 unless it was a decode step."""


def read_outputs(
    inputs: Several[ChunkInput],
    logits_of: Callable[[Several[int]], Array],
    sampler: Sampler,
    recorder: RouteRecorder | None,
    drawn: Several[int] = (),
) -> list[ChunkOutput]:
    """Scores and samples after a forward pass. `logits_of` takes rows of that pass."""
    outputs = [ChunkOutput() for _ in inputs]
    for chunk, output in zip(inputs, outputs, strict=True):
        for first in range(0, len(chunk.scored_rows), _SCORED_ROWS):
            some = slice(first, first + _SCORED_ROWS)
            logits = logits_of(chunk.scored_rows[some])
            output.prompt_scores += sampler.score(logits, chunk.next_tokens[some], chunk.top_logprobs)
    if sampling := {n: chunk for n, chunk in enumerate(inputs) if chunk.sampling}:
        logits = logits_of([row for chunk in sampling.values() for row in chunk.sampled_rows])
        rows, drafts = [one.sampling for one in sampling.values()], [one.draft for one in sampling.values()]
        if any(drafts):
            for n, (*accepted, last) in zip(sampling, sampler.verify(logits, rows, drafts), strict=True):
                outputs[n].accepted, outputs[n].sampled = [ChunkOutput(sampled=one) for one in accepted], last
        else:
            for n, last in zip(
                sampling, sampler.sample(logits, [row for (row,) in rows], drawn), strict=True
            ):
                outputs[n].sampled = last
    if recorder:
        for chunk, output in zip(inputs, outputs, strict=True):
            output.prompt_routes = list(map(recorder.route, chunk.routed_rows))
            if chunk.return_experts:
                for one, row in zip([*output.accepted, output], chunk.sampled_rows, strict=False):
                    one.route = recorder.route(row)
    return outputs
