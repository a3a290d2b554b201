"""Which router a prompt goes to."""

import random
from collections import Counter

import pytest

from expertd.api.affinity import PrefixAffinity

IDLE = {"a": 0, "b": 0, "c": 0}


def tokens(seed, count=40):
    return random.Random(seed).choices(range(150_000), k=count)


SYSTEM = tokens("system", 5000)


def test_conversations_with_one_system_prompt_are_spread_and_each_stays_where_it_began():
    affinity, histories = PrefixAffinity(), [SYSTEM + tokens(n, 8) for n in range(30)]
    homes = [affinity.choose(history, IDLE) for history in histories]
    assert Counter(homes) == dict.fromkeys(IDLE, 10)
    for turn in range(8):
        for n in random.Random(turn).sample(range(30), 30):
            histories[n] = histories[n][:-4] + tokens(f"{n} {turn}")  # without an empty reasoning block
            assert affinity.choose(histories[n], IDLE | {homes[n]: 3}) == homes[n]


def test_a_system_prompt_that_was_sent_alone_draws_only_a_few_conversations():
    affinity = PrefixAffinity()
    affinity.choose(SYSTEM, IDLE)
    homes = Counter(affinity.choose(SYSTEM + tokens(n), IDLE) for n in range(34))
    assert homes == {"a": 14, "b": 10, "c": 10}


def test_an_edited_turn_goes_back_to_the_turns_before_it():
    affinity, first = PrefixAffinity(), tokens(0)
    home = affinity.choose(first, IDLE)
    assert [affinity.choose(first + tokens(edit), IDLE) for edit in (1, 2, 3)] == [home] * 3


@pytest.mark.parametrize(
    "loads",
    [{"a": 4, "b": 0}, {"a": 129, "b": 100}, {"a restarted": 1, "b": 0}],
    ids=["busy", "busier", "gone"],
)
def test_a_conversation_leaves_a_router_that_is_overloaded_or_gone_for_good(loads):
    affinity = PrefixAffinity()
    assert affinity.choose(tokens(0), IDLE) == affinity.choose(tokens(0), {"a": 128, "b": 100}) == "a"
    assert affinity.choose(tokens(0) + tokens(1), loads) == "b"
    assert affinity.choose(tokens(0) + tokens(1) + tokens(2), {"a": 0, "b": 1}) == "b"


def test_a_few_choices_share_a_router_and_many_use_all():
    def loads_after(choices):
        affinity, loads = PrefixAffinity(), dict(IDLE)
        for _ in range(choices):
            loads[affinity.choose(SYSTEM, loads)] += 1
        return sorted(loads.values())

    assert loads_after(4) == [0, 0, 4]
    assert loads_after(300)[0] > 75


@pytest.mark.parametrize("count", [0, 1, 19])
def test_a_prompt_that_is_too_short_to_be_cached_goes_to_the_least_loaded(count):
    affinity = PrefixAffinity()
    assert [affinity.choose(tokens(0, count), IDLE | loads) for loads in ({}, {"a": 1})] == ["a", "b"]


def test_the_least_recently_used_prompt_is_forgotten():
    affinity = PrefixAffinity(capacity=2)
    for seed in (0, 1, 0, 2):
        affinity.choose(tokens(seed), {"a": 0})
    assert [affinity.choose(tokens(seed), {"a": 1, "b": 0}) for seed in (0, 2, 1)] == ["a", "a", "b"]
