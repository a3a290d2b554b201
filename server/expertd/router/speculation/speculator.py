"""Gets a draft for each sequence of a decode step, and keeps the parts that the policy finds worth a row."""

import logging
import time
from typing import NamedTuple
from weakref import WeakKeyDictionary

from expertd.planner.kv_cache import MAX_RUNNING
from expertd.router.engine.sequence import Chunk, Sequence
from expertd.router.engine.state_manager import StateManager
from expertd.router.engine.step import ChunkOutput, Speculation
from expertd.router.speculation.acceptance import Acceptance, AcceptanceRates
from expertd.router.speculation.draft_policy import DraftPolicy
from expertd.router.speculation.drafter import Draft, Drafter
from expertd.router.speculation.mtp_drafter import CONFIDENCES, MtpDrafter

log = logging.getLogger("expertd.router")
MAX_DRAFT = 15


class _Candidate(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that each is accepted


class _TrackRecord:
    """How often one drafter has been right, for each sequence."""

    def __init__(self) -> None:
        self._shared_rates = AcceptanceRates()
        self._acceptances = WeakKeyDictionary[Sequence, Acceptance]()

    def of(self, sequence: Sequence) -> Acceptance:
        if (acceptance := self._acceptances.get(sequence)) is None:
            acceptance = self._acceptances[sequence] = Acceptance(self._shared_rates)
        return acceptance

    def assess(self, sequence: Sequence, draft: Draft) -> _Candidate:
        """Cuts it before any end token."""
        tokens, confidences = draft
        end = min(map(tokens.index, sequence.request.end_tokens.intersection(tokens)), default=len(tokens))
        draft = Draft(tokens[:end], confidences[:end])
        return _Candidate(draft.tokens, self.of(sequence).assess(sequence.tokens, draft))


class Speculator(Speculation):
    def __init__(
        self, drafter: Drafter, policy: DraftPolicy, state: StateManager, mtp: MtpDrafter | None = None
    ) -> None:
        self._drafter, self._policy, self._state, self._mtp = drafter, policy, state, mtp
        self._record, self._mtp_record = _TrackRecord(), _TrackRecord()
        self._has_failed = False

    def drafts(self, sequences: list[Sequence], rows: int) -> dict[Sequence, list[int]]:
        rows = min(rows, MAX_RUNNING - len(sequences))  # the planner leaves memory for so many rows' logits
        if self._has_failed or rows <= 0 or not self._policy.wants_drafts(len(sequences)):
            return {}
        try:
            return self._choose(sequences, rows)
        except Exception:
            log.exception("drafting failed, and the router speculates no more")
            self._has_failed = True
            return {}

    def follow(self, chunks: list[Chunk], outputs: list[ChunkOutput]) -> None:
        if self._mtp and not self._has_failed:
            self._mtp.follow(chunks, outputs)

    def note_step(self, sequences: int, drafted: int, seconds: float) -> None:
        self._policy.note_step(sequences, drafted, seconds)

    def _choose(self, sequences: list[Sequence], rows: int) -> dict[Sequence, list[int]]:
        began = time.perf_counter()
        candidates = {sequence: self._propose(sequence) for sequence in sequences}
        wanted = self._plan_mtp(self._mtp, candidates, rows) if self._mtp else {}
        if self._mtp and wanted:
            candidates |= self._run_mtp(self._mtp, wanted, len(sequences))
        lengths = self._policy.lengths([one.chances for one in candidates.values()], rows)
        if not any(lengths) and not wanted:  # the head's passes have their own budget
            self._policy.note_unused_drafts(len(sequences), time.perf_counter() - began)
        chosen = zip(candidates.items(), lengths, strict=True)
        return {sequence: one.tokens[:length] for (sequence, one), length in chosen if length}

    def _longest(self, sequence: Sequence) -> int:
        """A sequence's last token needs no row, so a draft stops short of it."""
        return max(min(MAX_DRAFT, sequence.tokens_left - 1, self._state.draft_room(sequence)), 0)

    def _propose(self, sequence: Sequence) -> _Candidate:
        most = self._longest(sequence)
        return self._record.assess(sequence, self._drafter.propose(sequence, most) if most else Draft([], []))

    def _plan_mtp(
        self, mtp: MtpDrafter, candidates: dict[Sequence, _Candidate], rows: int
    ) -> dict[Sequence, int]:
        """The length of the head's draft, for each sequence to which it promises more than the candidate."""
        forecasts = {
            sequence: self._mtp_record.of(sequence).forecast(
                sequence.tokens, CONFIDENCES[: min(mtp.reach(sequence), self._longest(sequence))]
            )
            for sequence in candidates
        }
        options = [
            [max(one.chances, forecasts[sequence][:passes], key=sum) for sequence, one in candidates.items()]
            for passes in range(max(map(len, forecasts.values())) + 1)
        ]
        chosen = zip(candidates.items(), options[self._policy.passes(options, rows)], strict=True)
        return {sequence: len(chances) for (sequence, one), chances in chosen if chances is not one.chances}

    def _run_mtp(
        self, mtp: MtpDrafter, lengths: dict[Sequence, int], batch: int
    ) -> dict[Sequence, _Candidate]:
        began = time.perf_counter()
        if drafts := mtp.propose(lengths):
            self._policy.note_pass(batch, (time.perf_counter() - began) / max(lengths.values()))
        return {
            sequence: self._mtp_record.assess(sequence, Draft(tokens, CONFIDENCES[: len(tokens)]))
            for sequence, tokens in drafts.items()
            if tokens
        }
