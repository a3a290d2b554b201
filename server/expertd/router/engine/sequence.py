"""One generation: what was asked for, and how far it has come."""

import contextlib
import copy
import hashlib
import struct
from array import array
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import NamedTuple

from expertd.router.engine.routed_experts import Route
from expertd.router.sampling.constraint import Constraint, Grammar
from expertd.router.sampling.penalties import Penalties
from expertd.router.sampling.sampler import SamplingRow, Score
from expertd_kernels import BLOCK_TOKENS, Host, Sampling

_UNKNOWN = 2**32 - 1  # no vocabulary has this token


class FinishReason(Enum):
    STOP = "stop"
    LENGTH = "length"
    INVALID = "invalid"
    UNAVAILABLE = "unavailable"
    FAILED = "failed"


@dataclass(frozen=True)
class EngineRequest:
    prompt: list[int]
    max_tokens: int  # `generated` included
    generated: tuple[int, ...] = ()
    end_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    logprobs: int | None = None
    score_prompt: bool = False
    request_id: str = ""
    min_p: float = 0.0
    penalties: Penalties | None = None
    grammar: "Grammar | None" = None
    return_experts: bool = False
    return_prompt_experts: bool = False
    group: Hashable = None  # equal for the choices of one request


class Sequence:
    def __init__(self, request: EngineRequest) -> None:
        self.request = request
        self.group: Hashable = object() if request.group is None else request.group
        self.tokens = [*request.prompt, *request.generated]
        self.draft: list[int] = []  # the guesses at its next tokens that this step verifies
        self.computed = 0  # tokens that are in its state, which the state manager accounts for in these:
        self.blocks: list[int] = []
        self.window_blocks: list[int] = []
        self.first_window_block = 0  # the index that it has among all the sequence's blocks
        self.slot = -1  # of its recurrent state
        self.targets: dict[int, int] = {}  # the slot that this step writes after each number of tokens
        self.checkpoints: set[int] = set()  # the positions from which other requests are likely to resume
        self.earlier_branches: list[int] = []  # those that earlier requests left, and that still matter
        self.latest_snapshots: list[bytes] = []  # their keys, unless they are at checkpoints
        self.prompt_scores: list[Score] = []
        self.prompt_routes: list[Route] = []
        self.constraint = Constraint(request.grammar, len(request.prompt)) if request.grammar else None
        self.cached_tokens: int | None = None  # None until it is first admitted
        self.uncached: int | None = None  # the scheduler's estimate, while it waits
        self.last_turn = 0
        self.arrived = 0.0
        self.queued_seconds: float | None = None  # None until its first step
        self._keys: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed, to score the prompt's next token."""
        return range(
            len(self.prompt_scores), len(self.request.prompt) - 1 if self.request.score_prompt else 0
        )

    @property
    def unrouted(self) -> range:
        """The prompt's positions whose experts are still to be recorded."""
        return range(
            len(self.prompt_routes), len(self.request.prompt) if self.request.return_prompt_experts else 0
        )

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why it takes no more tokens."""
        generated = len(self.tokens) - len(self.request.prompt)
        if generated and self.tokens[-1] in self.request.end_tokens:
            return FinishReason.STOP
        return FinishReason.LENGTH if generated >= self.request.max_tokens else None

    @property
    def tokens_left(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - len(self.tokens)

    def with_next_token(self) -> contextlib.AbstractContextManager[None]:
        """Pretends that the token which is being sampled is known, and is no end token."""
        return self.followed_by([_UNKNOWN])

    @contextlib.contextmanager
    def followed_by(self, tokens: Iterable[int]) -> Iterator[None]:
        length = len(self.tokens)
        self.tokens.extend(tokens)
        try:
            yield
        finally:
            del self.tokens[length:]
            del self._keys[length // BLOCK_TOKENS :]

    def reusable_keys(self) -> list[bytes]:
        """The keys of the blocks that need not be computed, since no logits or routes are wanted there."""
        wanted = [positions.start for positions in (self.unscored, self.unrouted) if positions]
        skippable = min(wanted, default=len(self.tokens) - 1)
        return [self.key(block) for block in range(skippable // BLOCK_TOKENS)]

    def key(self, block: int) -> bytes:
        """A hash of the tokens up to the end of a full block."""
        for index in range(len(self._keys), block + 1):
            tokens = array("I", self.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
            before = self._keys[-1] if self._keys else b""
            self._keys.append(hashlib.blake2b(before + tokens.tobytes(), digest_size=16).digest())
        return self._keys[block]

    def key_at(self, position: int) -> bytes:
        """That of the block which ends there."""
        return self.key(position // BLOCK_TOKENS - 1)

    def keys_so_far(self) -> list[bytes]:
        return [self.key(block) for block in range(self.computed // BLOCK_TOKENS)]

    def sampling(self, accepted: int = 0) -> SamplingRow:
        """For the token after so many of its draft.

        The draw depends on the seed and the position alone, so a resumed request repeats it.
        """
        request, position = self.request, len(self.tokens) + accepted
        bits = hashlib.blake2b(struct.pack("<QQ", request.seed, position), digest_size=8).digest()
        draw = (int.from_bytes(bits, "little") >> 11) / 2**53
        how = Sampling(request.temperature, request.top_k, request.top_p, draw, request.min_p)
        processed = request.penalties or self.constraint
        return SamplingRow(how, request.logprobs, partial(self._process, accepted) if processed else None)

    def _process(self, accepted: int, logits: Host) -> None:
        with self.followed_by(self.draft[:accepted]):
            if penalties := self.request.penalties:
                penalties.apply(logits, self.tokens, len(self.request.prompt))
            if self.constraint:
                self.constraint.apply(logits, self.tokens)


class Chunk(NamedTuple):
    """A sequence's tokens in one step, with its draft if it has one."""

    sequence: Sequence
    start: int
    end: int

    @property
    def tokens(self) -> list[int]:
        sequence, start, end = self
        if not sequence.draft:
            return sequence.tokens[start:end]
        with sequence.followed_by(sequence.draft):
            return sequence.tokens[start:end]


def halves(chunks: list[Chunk], spare_slot: int) -> tuple[list[Chunk], list[Chunk]]:
    """Cuts a step in the middle of its tokens. A chunk that is cut passes its state on in a slot."""
    left = sum(end - start for _, start, end in chunks) // 2
    index = 0
    while left >= (size := chunks[index].end - chunks[index].start):
        left, index = left - size, index + 1
    if not left:
        return chunks[:index], chunks[index:]
    sequence, start, end = chunks[index]
    middle, first, second = start + left, copy.copy(sequence), copy.copy(sequence)
    first.targets = {middle: spare_slot} | {at: slot for at, slot in sequence.targets.items() if at <= middle}
    second.targets = {at: slot for at, slot in sequence.targets.items() if at > middle}
    second.slot = first.targets[middle]
    return [*chunks[:index], Chunk(first, start, middle)], [Chunk(second, middle, end), *chunks[index + 1 :]]
