"""The scheduler and its blocks, with no model."""

from hypothesis import given
from hypothesis import strategies as st

from expertd.router.engine.block_pool import BlockPool
from expertd.router.engine.scheduler import Scheduler
from expertd.router.engine.sequence import EngineRequest, Sequence


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 70), st.integers(1, 40)), min_size=1, max_size=12),
    st.integers(7, 20),
    st.integers(0, 20),
    st.integers(1, 60),
)
def test_every_sequence_ends_and_reads_only_its_own_past(requests, blocks, idle_limit, max_batch_tokens):
    scheduler, memory = Scheduler(BlockPool(blocks, idle_limit), max_batch_tokens, 8), {}
    for token, length, count in requests:
        scheduler.add(Sequence(EngineRequest([token] * length, count)))
    for step in range(10_000):
        chunks = scheduler.schedule()
        assert sum(end - start for _, start, end in chunks) <= max_batch_tokens
        for sequence, start, end in chunks:
            for position in range(end):
                cell, cache = (
                    (sequence.blocks[position // 16], position % 16),
                    sequence.tokens[: position + 1],
                )
                if position >= start:
                    memory[cell] = cache
                assert memory[cell] == cache and cell[0] < blocks
        for chunk in chunks:
            scheduler.commit(chunk)
            if chunk.sequence.pending == 0:
                chunk.sequence.tokens.append(step % 3)
                if chunk.sequence.finish_reason:
                    scheduler.remove(chunk.sequence)
        if not chunks:
            break
    assert (scheduler.running, scheduler.waiting, scheduler.blocks.used) == ([], {}, 0)


def test_idle_blocks_beyond_the_limit_are_reused_before_fresh_memory():
    blocks, touched = BlockPool(1000, idle_limit=5), set()
    for n in range(100):
        taken = blocks.take([], 1)
        blocks.publish(taken[0], bytes([n]))
        blocks.release(taken)
        touched.update(taken)
    assert len(touched) == 6
    assert blocks.cached([bytes([94])]) and not blocks.cached([bytes([93])])
