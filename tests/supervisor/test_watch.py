"""Whom the supervisor blames for a silence."""

from types import SimpleNamespace

import pytest

import expertd_client
from expertd.supervisor import watch


class Killed(Exception):
    pass


class FakeChild:
    def __init__(self, name, pid):
        self.name, self.pid = name, pid

    def restart_if_ended(self):
        pass

    def has_answered(self):
        return True

    def is_stopped(self):
        return False

    def kill(self):
        raise Killed(self.name)


def first_killed(monkeypatch, failure, *, replace_front):
    """Who is killed when every check fails, and at which check."""

    def cluster():
        checks.append(failure)
        raise failure

    monkeypatch.setattr(watch, "POLL_SECONDS", 0)
    checks, front = [], FakeChild("front end", 1)
    if replace_front:
        front.restart_if_ended = lambda: setattr(front, "pid", 4)
    with pytest.raises(Killed) as killed:
        watch.watch(SimpleNamespace(cluster=cluster), front, FakeChild("router", 2), [FakeChild("worker", 3)])
    return str(killed.value), len(checks)


@pytest.mark.parametrize(
    ("failure", "replace_front", "expected"),
    [
        (expertd_client.Timeout, False, ("front end", 5)),
        (expertd_client.Unavailable, False, ("router", 5)),
        (expertd_client.Unavailable, True, ("router", 15)),  # a new front end takes a while to find it
    ],
)
def test_the_first_silent_process_is_killed(monkeypatch, failure, replace_front, expected):
    assert first_killed(monkeypatch, failure.__new__(failure), replace_front=replace_front) == expected
