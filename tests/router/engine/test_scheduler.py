"""The scheduler and its state manager, with no model."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expertd.models.state import PoolSizes, window_blocks_for
from expertd.router.engine.block_pool import BlockPool
from expertd.router.engine.scheduler import Scheduler
from expertd.router.engine.sequence import EngineRequest, Sequence
from expertd.router.engine.state_manager import StateManager


class Simulation:
    """Each cell of a block, and each slot, holds the tokens that it was computed from."""

    def __init__(self, pools, idle_limit, window, max_batch_tokens):
        self.pools, self.window, self.max_batch_tokens = pools, window, max_batch_tokens
        self.scheduler = Scheduler(
            StateManager.of(pools, idle_limit, window, max_batch_tokens), max_batch_tokens, 8
        )
        self.cells, self.window_cells, self.slots = {}, {}, {-1: []}

    def run(self, requests, fails=lambda step: False, short=None):
        sequences = [Sequence(request) for request in requests]
        for sequence in sequences:
            self.scheduler.add(sequence)
        for step in range(20_000):
            if not (chunks := self.scheduler.schedule(short)):
                break
            assert sum(end - start for _, start, end in chunks) <= self.max_batch_tokens
            for compute in (self._write, self._read):
                for chunk in chunks:
                    compute(*chunk)
            for chunk in [] if fails(step) else chunks:
                self._commit(chunk, step)
        state = self.scheduler.state
        assert (self.scheduler.running, self.scheduler.waiting) == ([], set())
        assert not any(pool.used for pool in (state.blocks, *(kind.pool for kind in state.others)))
        return sequences

    def _places(self, sequence, start, end):
        for position in range(end):
            block, offset = divmod(position, 16)
            assert sequence.blocks[block] < self.pools.blocks
            yield position, self.cells, (sequence.blocks[block], offset)
            if self.pools.window_blocks and position > start - self.window:
                assert block >= sequence.first_window_block
                own = sequence.window_blocks[block - sequence.first_window_block]
                assert own < self.pools.window_blocks
                yield position, self.window_cells, (own, offset)

    def _write(self, sequence, start, end):
        for position, memory, cell in self._places(sequence, start, end):
            if position >= start:
                memory[cell] = sequence.tokens[: position + 1]
        for position, slot in sequence.targets.items():
            assert start < position <= end and slot < self.pools.slots
            self.slots[slot] = sequence.tokens[:position]

    def _read(self, sequence, start, end):
        for position, memory, cell in self._places(sequence, start, end):
            assert memory[cell] == sequence.tokens[: position + 1]
        if self.pools.slots:
            assert self.slots[sequence.slot] == sequence.tokens[:start] and end in sequence.targets

    def _commit(self, chunk, step):
        self.scheduler.state.commit(chunk)
        if chunk.sequence.pending == 0:
            chunk.sequence.tokens.append(step % 3)
            if chunk.sequence.finish_reason:
                self.scheduler.remove(chunk.sequence)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 70), st.integers(1, 40)), min_size=1, max_size=12),
    st.tuples(st.integers(7, 20), st.none() | st.integers(0, 10), st.sampled_from([0, 2, 3, 5, 12])),
    st.integers(0, 20),
    st.integers(1, 50),
    st.integers(1, 60),
    st.sampled_from([2, 7, 10**6]),
    st.tuples(st.integers(1, 12), st.none() | st.integers(1, 20)),
)
def test_every_sequence_ends_and_reads_only_its_own_past(
    requests, sizes, idle_limit, window, chunk, failing, sharing
):
    groups, short = sharing
    blocks, spare, slots = sizes
    pools = PoolSizes(blocks, 0 if spare is None else window_blocks_for(window, chunk) + spare, slots)
    requests = [
        EngineRequest([token] * length, count, group=n % groups)
        for n, (token, length, count) in enumerate(requests)
    ]
    Simulation(pools, idle_limit, window, chunk).run(requests, lambda step: step % failing == 1, short)


def test_a_long_prompt_passes_through_the_window_without_evicting_another_conversation():
    simulation = Simulation(PoolSizes(1000, 24), 1000, 40, 64)
    (first,) = simulation.run([EngineRequest([5] * 300, 40)])
    simulation.run([EngineRequest([6] * 1000, 1)])
    whole, without_reasoning = first.tokens + [7] * 9, first.tokens[:296] + [8] * 9
    turns = [simulation.run([EngineRequest(prompt, 1)])[0] for prompt in (whole, without_reasoning)]
    assert [turn.cached_tokens for turn in turns] == [336, 272]


def test_a_long_answer_keeps_one_snapshot_and_so_evicts_no_other():
    simulation = Simulation(PoolSizes(1000, slots=7), 1000, 0, 64)
    (first,) = simulation.run([EngineRequest([5] * 100, 40)])
    simulation.run([EngineRequest([6] * 300, 300)])
    assert simulation.run([EngineRequest(first.tokens, 1)])[0].cached_tokens == 128


def run_many(pools, window=0):
    """Gives a function that runs prompts together, with answers of 40 tokens. Nothing is checked."""
    scheduler, words = (
        Scheduler(StateManager.of(pools, pools.blocks, window, 512), 512, 256),
        itertools.count(100),
    )

    def run(*prompts):
        sequences = [Sequence(EngineRequest(prompt, 40)) for prompt in prompts]
        for sequence in sequences:
            scheduler.add(sequence)
        while chunks := scheduler.schedule():
            for chunk in chunks:
                scheduler.state.commit(chunk)
                if not chunk.sequence.pending:
                    chunk.sequence.tokens.append(next(words))
                if chunk.sequence.finish_reason:
                    scheduler.remove(chunk.sequence)
        return sequences

    return run


BOUNDED = [(PoolSizes(9999, slots=15), 0), (PoolSizes(9999, 80), 100)]


@pytest.mark.parametrize("bounded", BOUNDED)
def test_the_turn_after_a_long_tool_loop_resumes_from_the_loops_start(bounded):
    run, history = run_many(*bounded), []
    for _ in range(4):
        question = looping = history + [2] * 300
        for call in range(40):
            (turn,) = run(looping)
            assert turn.cached_tokens >= (len(looping) - 100 - 16 if call else len(history) - 32)
            looping = turn.tokens + [3] * 100
        history = [*question[:-4], 4]


def test_sixteen_conversations_that_drop_their_reasoning_all_resume():
    run, prompts = run_many(PoolSizes(9999, slots=80)), [[n] * 500 for n in range(16)]
    run(*prompts)
    for _ in range(4):
        before, prompts = len(prompts[0]), [prompt[:-4] + [50] * 200 for prompt in prompts]
        assert min(turn.cached_tokens for turn in run(*prompts)) >= before - 32


def test_a_snapshot_that_others_resumed_from_outlives_its_own_request():
    run, system = run_many(PoolSizes(9999, slots=40)), [1] * 1024
    run(*(system + [n] * 100 for n in range(2, 8)))
    assert run(system + [9] * 100)[0].cached_tokens == 1024


@pytest.mark.parametrize("bounded", BOUNDED)
@pytest.mark.parametrize("length", range(300, 316))
def test_an_answer_that_lost_its_last_tokens_is_still_reused(bounded, length):
    run = run_many(*bounded)
    (first,) = run([1] * length)
    assert run(first.tokens[:-8] + [2] * 50)[0].cached_tokens >= len(first.tokens) - 8 - 16


def test_idle_blocks_beyond_the_limit_are_reused_before_fresh_memory():
    blocks, touched = BlockPool(1000, idle_limit=5), set()
    for n in range(100):
        taken = blocks.take(1)
        blocks.publish(taken[0], bytes([n]))
        blocks.release(taken)
        touched.update(taken)
    assert len(touched) == 6
    assert bytes([94]) in blocks and bytes([93]) not in blocks
