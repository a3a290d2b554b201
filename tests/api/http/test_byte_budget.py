import asyncio
import contextlib
import random

import pytest

from expertd.api.http.byte_budget import ByteBudget
from expertd.api.http.errors import ApiError

MIB = 1 << 20


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


def test_large_shares_take_turns_and_small_ones_pass_them():
    async def run():
        budget = ByteBudget(16 * MIB)
        with contextlib.ExitStack() as stack:
            first, oversize, later, small = (stack.enter_context(budget.share()) for _ in range(4))
            await first.acquire(8 * MIB)
            waits = [asyncio.create_task(oversize.acquire(99 * MIB))]
            waits.append(asyncio.create_task(later.acquire(2 * MIB)))  # it fits, but it is not its turn
            await settle()
            await small.acquire(MIB)
            assert [wait.done() for wait in waits] == [False, False]
            first.resize(0)
            await settle()
            assert [wait.done() for wait in waits] == [True, True] and budget.used == 11 * MIB
            small.resize(2 * MIB)
            with pytest.raises(ApiError, match="memory for requests is full"):
                small.resize(3 * MIB)
        assert budget.used == 0

    asyncio.run(run())


def test_a_small_share_that_had_to_wait_passes_a_large_one_too():
    async def run():
        budget = ByteBudget(4 * MIB)
        with contextlib.ExitStack() as stack:
            *holders, large, small = (stack.enter_context(budget.share()) for _ in range(5))
            for share, size in zip(holders, (2, 1, 1), strict=True):
                share.resize(size * MIB)
            waits = [asyncio.create_task(large.acquire(2 * MIB)), asyncio.create_task(small.acquire(MIB))]
            await settle()
            holders[2].resize(0)
            await settle()
            assert [wait.done() for wait in waits] == [False, True]
            waits[0].cancel()

    asyncio.run(run())


@pytest.mark.parametrize("options", [{"timeout": 0.01}, {"max_waiting": 0}])
def test_a_share_that_cannot_wait_gets_a_429(options):
    async def run():
        budget = ByteBudget(16 * MIB, **options)
        with budget.share() as first, budget.share() as second:
            await first.acquire(12 * MIB)
            with pytest.raises(ApiError) as refusal:
                await second.acquire(5 * MIB)
            assert (refusal.value.status, budget.used) == (429, 8 * MIB)

    asyncio.run(run())


def test_random_shares_and_cancellations_keep_the_limit_and_leak_nothing():
    async def use(budget, size, steps):
        with budget.share() as share:
            await share.acquire(size)
            for _ in range(steps):
                assert budget.used <= budget.limit
                await asyncio.sleep(0)

    async def run(draw):
        budget = ByteBudget(16 * MIB)
        sizes = [int(2 ** draw.uniform(10, 25)) for _ in range(300)]
        tasks = [asyncio.create_task(use(budget, size, draw.randrange(9))) for size in sizes]
        for task in draw.sample(tasks, 100):
            await asyncio.sleep(0)
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert not any(isinstance(result, Exception) for result in results) and budget.used == 0

    for seed in range(5):
        asyncio.run(run(random.Random(seed)))
