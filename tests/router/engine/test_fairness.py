"""Requests share the batch, a short prompt passes a long one, and nothing starves."""

import itertools
from collections import Counter

import pytest

from expertd.models.state import PoolSizes
from expertd.router.engine import pacing
from expertd.router.engine.core import Engine, RequestStream
from expertd.router.engine.pacing import TARGET_SECONDS, Pace
from expertd.router.engine.scheduler import Scheduler
from expertd.router.engine.sequence import EngineRequest, Sequence
from expertd.router.engine.state_manager import StateManager
from tests.support import models
from tests.support.engines import Parts, bits, generate

SHORT = 64


class Batch:
    """A scheduler with no model. No two prompts start alike."""

    def __init__(self, blocks=99_999, places=256):
        self.scheduler = Scheduler(StateManager.of(PoolSizes(blocks), blocks, 0, 512), 512, places)
        self._words = itertools.count()

    def ask(self, length, max_tokens=1, prompts=1, n=1, start=()):
        texts, group = [[*start, *[next(self._words)] * length] for _ in range(prompts)], object()
        sequences = [
            Sequence(EngineRequest(text, max_tokens, group=group)) for text in texts for _ in range(n)
        ]
        for sequence in sequences:
            self.scheduler.add(sequence)
        return sequences

    def step(self):
        chunks = self.scheduler.schedule(SHORT)
        for chunk in chunks:
            self.scheduler.state.commit(chunk)
            if not chunk.sequence.pending:
                chunk.sequence.tokens.append(0)
            if chunk.sequence.finish_reason:
                self.scheduler.remove(chunk.sequence)
        return Counter({sequence: end - start for sequence, start, end in chunks})

    def until_answered(self, sequence, meanwhile=lambda: None):
        steps = []
        while len(sequence.tokens) == len(sequence.request.prompt):
            assert len(steps) < 2000
            meanwhile()
            steps.append(self.step())
        return steps


def test_a_lone_prompt_takes_whole_steps_and_short_ones_beside_a_stream():
    batch = Batch()
    assert [step.total() for step in batch.until_answered(*batch.ask(1100))] == [512, 512, 76]
    (stream,) = batch.ask(3, max_tokens=999)
    batch.step()
    steps = batch.until_answered(*batch.ask(630))
    assert [(step[stream], step.total()) for step in steps] == [(1, SHORT)] * 10


@pytest.mark.parametrize(
    ("load", "sizes"),
    [
        ({"length": 20_000}, {}),
        ({"length": 10, "prompts": 1000}, {}),
        ({"length": 10, "prompts": 1000}, {"places": 16}),
        ({"length": 10, "prompts": 1000}, {"blocks": 50}),
        ({"length": 3000, "prompts": 50}, {}),
        ({"length": 300, "n": 128}, {}),
    ],
)
def test_a_short_request_is_answered_at_once_and_then_in_every_step(load, sizes):
    batch = Batch(**sizes)
    batch.ask(**load, max_tokens=200)
    for _ in range(20):
        batch.step()
    (chat,) = batch.ask(60, max_tokens=20)
    steps = batch.until_answered(chat)
    assert len(steps) <= 3
    steps += [batch.step() for _ in range(19)]
    assert chat.finish_reason and max(step.total() for step in steps) <= SHORT


def test_a_newcomer_passes_the_prompts_that_a_broken_off_step_admitted():
    batch = Batch()
    batch.ask(16, max_tokens=16, prompts=1000)
    assert len(batch.scheduler.schedule(SHORT)) == 32
    assert len(batch.until_answered(*batch.ask(40))) == 1


def test_a_long_prompt_that_is_mostly_cached_counts_as_short():
    batch = Batch()
    (first,) = batch.ask(9000)
    batch.until_answered(first)
    batch.ask(4000)
    batch.step()
    assert len(batch.until_answered(*batch.ask(20, start=first.tokens))) == 1


def test_two_batches_get_equal_turns_and_so_do_their_choices():
    batch, given = Batch(), Counter()
    large, small = batch.ask(2, 999, prompts=200), batch.ask(2, 999, prompts=50)
    batch.until_answered(large[-1])
    for _ in range(50):
        given += batch.step()
    assert {given[one] for one in large} == {50 * SHORT // 2 // 200}
    assert {given[one] for one in small} == {50 * SHORT // 2 // 50}


def test_endless_short_prompts_leave_a_long_one_a_quarter():
    batch = Batch()
    assert len(batch.until_answered(*batch.ask(1600), lambda: batch.ask(SHORT))) <= 1600 // (SHORT // 4)


def test_a_prompt_that_needs_the_whole_cache_is_passed_for_a_while_and_then_fits():
    batch, passing = Batch(blocks=100), []
    batch.ask(3, max_tokens=5)
    batch.step()
    batch.until_answered(*batch.ask(1599), lambda: passing.extend(batch.ask(3, max_tokens=5)))
    assert 10 < sum(bool(one.finish_reason) for one in passing) < 100


def test_nobody_waits_behind_a_prompt_that_an_older_stream_keeps_out():
    batch = Batch(blocks=100)
    (stream,) = batch.ask(400, max_tokens=300)
    batch.step()
    (long,) = batch.ask(1500)
    batch.step()
    assert all(len(batch.until_answered(*batch.ask(20))) == 1 for _ in range(200))
    batch.until_answered(long, lambda: batch.ask(3, max_tokens=5))
    assert stream.finish_reason


def test_the_choices_of_a_prompt_share_one_list():
    client = RequestStream()
    first, second, other = (client.grouped(EngineRequest([5, last], 1), 7) for last in (6, 6, 7))
    assert first.prompt is second.prompt and other.prompt == [5, 7] and first.group == other.group


@pytest.mark.parametrize("together", ["choices", "requests"])
def test_a_shared_prompt_is_computed_once(together):
    batch = Batch()
    if together == "choices":
        sequences = batch.ask(200, n=8)
    else:
        sequences = [batch.ask(10 - n, start=[10**6] * 1024)[0] for n in range(8)]
    computed = sum(step.total() for step in batch.until_answered(sequences[-1]))
    assert computed <= len(sequences[0].request.prompt) + 7 * 16


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (lambda tokens: 0.03 + tokens / 150, (50, 56)),  # a CPU
        (lambda tokens: 0.01 + tokens / 20_000, (512, 512)),  # a GPU
        (lambda tokens: 3 + min(tokens, 100) / 50, (512, 512)),  # experts that come from a disk
    ],
)
def test_a_short_step_takes_its_time_or_twice_the_least_that_any_takes(seconds, expected):
    pace = Pace(512)
    for _ in range(30):
        pace.note_step(pace.tokens, seconds(pace.tokens))
        pace.note_step(1, 0.04)
    assert expected[0] <= pace.tokens <= expected[1]
    assert seconds(pace.tokens) <= max(TARGET_SECONDS, 2 * seconds(16))


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_moe"])
def test_a_newcomer_breaks_off_a_long_step_and_changes_no_bit(tmp_path, monkeypatch, family):
    parts = Parts(models.save(models.build(family), tmp_path))
    long, short = (EngineRequest(list(range(3, end)), 3, logprobs=2) for end in (200, 9))
    expected = list(map(bits, generate(parts.engine(), [long, short])))
    plain, client, outputs = parts.engine(), RequestStream(), [[], []]
    engine = Engine(plain.scheduler, plain._runner, parts.dispatcher, pace=Pace(512))
    clock, submit = itertools.count(), engine._failover.submit

    def arrive(*call):
        monkeypatch.setattr(engine._failover, "submit", submit)
        engine.start(client, 1, short)
        return submit(*call)

    monkeypatch.setattr(pacing, "time", type("Slow", (), {"monotonic": staticmethod(clock.__next__)}))
    monkeypatch.setattr(engine._failover, "submit", arrive)
    engine.start(client, 0, long)
    engine.step()
    assert engine.steps == 0
    engine.step()
    assert [one.computed for one in engine.scheduler.running] == [32 - 6, 6]
    while not engine.idle:
        engine.step()
    while not client.outputs.empty():
        for output in client.outputs.get():
            outputs[output.id].append(output)
    assert list(map(bits, outputs)) == expected
