"""Gets a draft for each sequence of a decode step, and keeps the parts that the policy finds worth a row."""

import time
from weakref import WeakKeyDictionary

from expertd.models.moe import Experts
from expertd.planner.kv_cache import MAX_RUNNING
from expertd.router.engine.sequence import Chunk, Sequence
from expertd.router.engine.state_manager import StateManager
from expertd.router.engine.step import ChunkOutput, Speculation
from expertd.router.speculation.acceptance import Acceptance, AcceptanceRates
from expertd.router.speculation.draft_policy import DraftPolicy
from expertd.router.speculation.drafter import Draft, Drafter

MAX_DRAFT = 15


class Speculator(Speculation):
    def __init__(self, drafter: Drafter, policy: DraftPolicy, state: StateManager) -> None:
        self._drafter, self._policy, self._state = drafter, policy, state
        self._shared_rates = AcceptanceRates()
        self._acceptances = WeakKeyDictionary[Sequence, Acceptance]()

    def drafts(self, sequences: list[Sequence], rows: int) -> dict[Sequence, list[int]]:
        rows = min(rows, MAX_RUNNING - len(sequences))  # the planner leaves memory for so many rows' logits
        if rows <= 0 or not self._policy.wants_drafts(len(sequences)):
            return {}
        began = time.perf_counter()
        drafts = list(map(self._propose, sequences))
        lengths = self._policy.lengths(list(map(self._chances, sequences, drafts)), rows)
        if not any(lengths):
            self._policy.note_unused_drafts(len(sequences), time.perf_counter() - began)
        chosen = zip(sequences, drafts, lengths, strict=True)
        return {sequence: draft.tokens[:length] for sequence, draft, length in chosen if length}

    def follow(self, chunks: list[Chunk], outputs: list[ChunkOutput], experts: Experts) -> None:
        self._drafter.follow(chunks, outputs, experts)

    def note_step(self, sequences: int, drafted: int, seconds: float) -> None:
        self._policy.note_step(sequences, drafted, seconds)

    def _propose(self, sequence: Sequence) -> Draft:
        """A sequence's last token needs no row, so a draft stops short of it."""
        most = min(MAX_DRAFT, sequence.tokens_left - 1, self._state.draft_room(sequence))
        if most <= 0:
            return Draft([], [])
        tokens, confidences = self._drafter.propose(sequence, most)
        end = min(map(tokens.index, sequence.request.end_tokens.intersection(tokens)), default=most)
        return Draft(tokens[:end], confidences[:end])

    def _chances(self, sequence: Sequence, draft: Draft) -> list[float]:
        if (acceptance := self._acceptances.get(sequence)) is None:
            acceptance = self._acceptances[sequence] = Acceptance(self._shared_rates)
        return acceptance.assess(sequence.tokens, draft)
