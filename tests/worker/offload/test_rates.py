"""How a GPU worker shares its misses between copying and the CPU."""

import itertools

import pytest

from expertd.worker.offload.rates import Miss, MissRates


def misses(*rows, pinned=True):
    return [Miss(expert, count, pinned) for expert, count in enumerate(rows)]


@pytest.mark.parametrize(("one_row", "on_cpu"), [(1.0, 6), (0.5, 8), (3.0, 3), (13.0, 0), (0.01, 12)])
def test_equal_misses_are_shared_by_the_rates(one_row, on_cpu):
    assert len(MissRates(1.0, 0.0, one_row, one_row).cpu_share(misses(*[1] * 12), [])) == on_cpu


def test_no_other_share_would_finish_sooner():
    rates, either, copied = MissRates(1.0, 0.0, 0.4, 6.0), misses(40, 1, 9, 2, 17, 1, 5, 3), misses(1, 1)

    def seconds(share):
        return max(sum(map(rates.on_cpu, share)), len(either) + len(copied) - len(share))

    shares = (share for count in range(9) for share in itertools.combinations(either, count))
    assert seconds(rates.cpu_share(either, copied)) == pytest.approx(min(map(seconds, shares)))


def test_the_cpu_takes_a_miss_that_a_copy_would_have_to_read_first():
    on_disk = Miss(1, 1, pinned=False)
    assert MissRates(1.0, 5.0, 2.0, 2.0).cpu_share([*misses(1), on_disk], []) == [on_disk]


def test_the_share_follows_what_the_cpu_really_takes_and_outlives_one_stall():
    rates, twelve = MissRates(1.0, 0.0, 1.0, 1.0), misses(*[1] * 12)
    rates.observe(misses(1, pinned=False), 1000.0)
    assert rates.slowdown == 1
    rates.observe(twelve, 1000.0)
    assert len(rates.cpu_share(twelve, [])) == 5
    for _ in range(50):
        rates.observe(twelve, 12 * 3.0)
    assert len(rates.cpu_share(twelve, [])) == 3
