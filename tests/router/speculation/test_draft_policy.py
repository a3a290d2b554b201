"""The policy on simulated machines, whose clock is a formula."""

import random

import pytest

from expertd.router.speculation.acceptance import Acceptance, AcceptanceRates
from expertd.router.speculation.draft_policy import MeasuredPolicy
from expertd.router.speculation.drafter import Draft

MACHINES = {
    "cpu": lambda sequences, drafted: 0.02 + 0.008 * (sequences + drafted),
    "disk": lambda sequences, drafted: 0.5 * (sequences + drafted),
    "graphs": lambda sequences, drafted: 0.012 + 0.0001 * drafted if drafted else 0.004,
}


def speedup(machine, rate, sequences=1, policy=None, steps=1100, noise=0.1):
    policy, chance, tokens, seconds = policy or MeasuredPolicy(), random.Random(0), 0.0, 0.0
    chances = [[rate**n for n in range(1, 16)]] * sequences
    for _ in range(steps):
        lengths = policy.lengths(chances, 64) if policy.wants_drafts(sequences) else []
        took = machine(sequences, sum(lengths))
        policy.note_step(sequences, sum(lengths), took * chance.uniform(1 - noise, 1 + noise))
        tokens += sequences + sum(sum(chances[0][:length]) for length in lengths)
        seconds += took
    return tokens / seconds * machine(sequences, 0) / sequences


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize("rate", [0.1, 0.5, 0.95])
@pytest.mark.parametrize("sequences", [1, 16])
def test_it_comes_close_to_the_best_fixed_length_and_hardly_ever_loses(machine, rate, sequences):
    best = max(
        sum(rate**n for n in range(length + 1))
        * machine(sequences, 0)
        / machine(sequences, sequences * length)
        for length in range(min(15, 64 // sequences) + 1)
    )
    assert speedup(machine, rate, sequences) > max(0.97, 0.9 * best)


def test_it_follows_a_machine_that_changes():
    policy = MeasuredPolicy()
    assert speedup(MACHINES["cpu"], 0.8, policy=policy) > 1.4
    assert speedup(MACHINES["disk"], 0.8, policy=policy) > 0.93
    speedup(MACHINES["cpu"], 0.8, policy=policy)
    assert speedup(MACHINES["cpu"], 0.8, policy=policy) > 1.4


def test_rows_go_to_the_sequences_whose_drafts_are_likely():
    policy = MeasuredPolicy()
    assert policy.lengths([[0.05, 0.01], [], [0.9, 0.8, 0.7]], 9) == [0, 0, 3]
    assert policy.lengths([[0.95, 0.5], [0.9, 0.8, 0.7]], 3) == [1, 2]


def test_drafting_pauses_where_it_costs_much_and_gives_nothing():
    policy, wanted = MeasuredPolicy(), 0
    for _ in range(500):
        if policy.wants_drafts(200):
            wanted += 1
            policy.note_unused_drafts(200, 0.002)
        policy.note_step(200, 0, 0.02)
    assert 0 < wanted * 0.002 <= 0.01 * 500 * 0.02


def test_a_sequence_starts_from_the_shared_rate_and_learns_its_own():
    def chance(acceptance, token, steps):
        return [acceptance.assess([token] * n, Draft([1, 1], [0.5, 0.5])) for n in range(steps)][-1]

    shared = AcceptanceRates()
    assert chance(Acceptance(shared), 1, 1) == [0.5, 0.25]
    assert chance(Acceptance(shared), 1, 200)[1] > 0.95
    assert chance(Acceptance(shared), 2, 1)[0] > 0.95
    assert chance(Acceptance(shared), 2, 20)[0] < 0.2


def head_speedup(policy, rate, pass_cost, steps=600):
    """Also gives the share of the steps in which the head ran."""
    machine, chances, tokens, seconds, runs = MACHINES["cpu"], [rate**n for n in range(1, 5)], 0.0, 0.0, 0
    for _ in range(steps):
        passes = policy.passes([[chances[:n]] for n in range(5)], 64) if policy.wants_drafts(1) else 0
        if passes:
            policy.note_pass(1, pass_cost * machine(1, 0))
        (length,) = policy.lengths([chances[:passes]], 64)
        policy.note_step(1, length, machine(1, length))
        tokens += 1 + sum(chances[:length])
        seconds += machine(1, length) + passes * pass_cost * machine(1, 0)
        runs += passes > 0
    return tokens / seconds * machine(1, 0), runs / steps


@pytest.mark.parametrize(("rate", "pass_cost"), [(0.9, 0.8), (0.2, 0.15)], ids=["slow", "wrong"])
def test_a_head_that_loses_stands_down_but_is_still_tried(rate, pass_cost):
    policy = MeasuredPolicy()
    gain, share = head_speedup(policy, rate, pass_cost)
    assert gain > 0.98
    assert 0 < share < 0.1
    assert head_speedup(policy, 0.9, 0.1, steps=2000)[0] > 1.4
