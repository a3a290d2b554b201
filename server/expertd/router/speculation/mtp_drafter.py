"""Drafts from the checkpoint's MTP head, and keeps that head's KV cache in step with the model's."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from expertd.models.moe import Experts
from expertd.models.mtp import MtpHead
from expertd.models.state import PoolSizes, StepInputs
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.dispatch.failover import Failover
from expertd.router.engine.buffers import block_table
from expertd.router.engine.sequence import Chunk, Sequence
from expertd.router.engine.step import ChunkOutput
from expertd.runtime.errors import Unavailable
from expertd_kernels import BLOCK_TOKENS, Array, Batch

log = logging.getLogger("expertd.router")
# One for each pass. After the first, the head reads its own output in place of the model's.
CONFIDENCES = [0.7, 0.6, 0.6, 0.6]


class _HeadRows(NamedTuple):
    """The head's inputs for a run of one sequence's positions."""

    start: int
    hidden: Array  # [T, D]
    following: list[int]  # the token after each position

    @property
    def end(self) -> int:
        return self.start + len(self.following)

    @property
    def last(self) -> "_HeadRows":
        """A copy, so that the other rows' memory is freed."""
        return _HeadRows(self.end - 1, self.hidden[-1:] + 0, self.following[-1:])


class MtpDrafter:
    """A sequence's rows wait in a backlog, until it is drafted for or they complete a block.

    So a block in the prefix cache has all the head's keys and values too. Its last ones rest on the token
    that followed in the request that wrote them, which can only make another request's drafts worse.
    """

    def __init__(
        self, head: MtpHead, dispatcher: Dispatcher, pools: PoolSizes, max_batch_tokens: int
    ) -> None:
        self._head, self._kernels, self._state = head, head.decoder.kernels, head.new_state(pools)
        self._failover, self._max_batch_tokens = Failover(dispatcher), max_batch_tokens
        self._has_failed = False
        self._backlogs = WeakKeyDictionary[Sequence, _HeadRows]()

    def follow(self, chunks: list[Chunk], outputs: list[ChunkOutput]) -> None:
        """Takes the rows that a step is about to commit. The step may be repeated."""
        if self._has_failed:
            return
        with self._stopping_on_failure():
            for chunk, output in zip(chunks, outputs, strict=True):
                if output.finite and not (output.sampled and output.sampled.error):
                    self._follow_chunk(chunk, output)

    def reach(self, sequence: Sequence) -> int:
        """The longest draft. A pass takes a position in the sequence's blocks, after a row of the model's."""
        backlog = self._backlogs.get(sequence)
        if self._has_failed or backlog is None or backlog.end != sequence.computed:
            return 0
        return min(len(CONFIDENCES), len(sequence.blocks) * BLOCK_TOKENS - sequence.computed + 1)

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Gives nothing if it fails. The step that follows deals with a lack of workers."""
        with (
            self._stopping_on_failure(),
            contextlib.suppress(Unavailable),
            self._failover.attempt() as experts,
        ):
            return self._draft(lengths, experts)
        return {}

    @contextlib.contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            log.exception("the MTP head failed, and drafts no more")
            self._has_failed = True

    def _follow_chunk(self, chunk: Chunk, output: ChunkOutput) -> None:
        sequence, start, end = chunk
        assert output.hidden is not None
        count = end - start - len(sequence.draft) + len(output.accepted)
        sampled = output.sampled.token if output.sampled else 0  # or else a prompt is only being scored
        with sequence.followed_by([*sequence.draft[: len(output.accepted)], sampled]):
            following = sequence.tokens[start + 1 : start + count + 1]
        self._extend(sequence, _HeadRows(start, self._head.from_model(output.hidden[:count]), following))
        if (start + count) // BLOCK_TOKENS > start // BLOCK_TOKENS:
            self._store(sequence)

    def _draft(self, lengths: Mapping[Sequence, int], experts: Experts) -> dict[Sequence, list[int]]:
        """Each pass adds a token to every draft, with the draw that the model will use at that position."""
        if sum(len(self._backlogs[sequence].following) for sequence in lengths) > self._max_batch_tokens:
            for sequence in lengths:
                self._store(sequence)
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in lengths}
        batch = {sequence: self._backlogs[sequence] for sequence in lengths}
        while batch:
            last_rows = [
                end - 1 for end in itertools.accumulate(len(one.following) for one in batch.values())
            ]
            hidden = self._head.forward(*self._inputs(batch), self._state, experts, last_rows)
            draws = [sequence.sampling(len(drafts[sequence])).how for sequence in batch]
            tokens = self._kernels.sample(self._head.decoder.unembed(hidden), draws)
            passed, batch = batch, {}
            for row, (sequence, token) in enumerate(zip(passed, tokens, strict=True)):
                if token >= 0:  # or else its logits are not finite
                    drafts[sequence].append(token)
                    if len(drafts[sequence]) < lengths[sequence]:
                        batch[sequence] = _HeadRows(passed[sequence].end, hidden[row : row + 1], [token])
        for sequence in lengths:
            self._backlogs[sequence] = self._backlogs[sequence].last
        return drafts

    def _extend(self, sequence: Sequence, new: _HeadRows) -> None:
        """After a preemption, the new rows may start anywhere."""
        old = self._backlogs.get(sequence)
        if old and old.start < new.start <= old.end:
            kept = new.start - old.start
            hidden = self._kernels.concatenate([old.hidden[:kept], new.hidden])
            new = _HeadRows(old.start, hidden, old.following[:kept] + new.following)
        self._backlogs[sequence] = new

    def _store(self, sequence: Sequence) -> None:
        """The last row stays in the backlog too, since a draft starts from it."""
        backlog = self._backlogs[sequence]
        self._head.store(*self._inputs({sequence: backlog}), self._state)
        self._backlogs[sequence] = backlog.last

    def _inputs(self, batch: Mapping[Sequence, _HeadRows]) -> tuple[Array, StepInputs]:
        kernels, key = self._kernels, self._head.batch_key
        chunks = [Chunk(sequence, rows.start, rows.end) for sequence, rows in batch.items()]
        tokens = [token for rows in batch.values() for token in rows.following]
        starts = np.cumsum([0, *(end - start for _, start, end in chunks)], dtype=np.int32)
        lengths = np.array([chunk.end for chunk in chunks], np.int32)
        blocks = block_table(chunks, key.windowed, max(len(sequence.blocks) for sequence in batch))
        angles = key.rope.at(np.concatenate([np.arange(start, end) for _, start, end in chunks]))
        layout = Batch(*map(kernels.upload, (starts, lengths, blocks, *angles)))
        hidden = kernels.concatenate([rows.hidden for rows in batch.values()])
        return hidden, StepInputs(kernels.upload(np.array(tokens, np.int32)), {key: layout}, None, {})
