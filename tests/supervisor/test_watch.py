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
        watch.watch(
            SimpleNamespace(cluster=cluster), front, [FakeChild("router", 2)], [FakeChild("worker", 3)]
        )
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


@pytest.mark.parametrize(("replace_front", "expected"), [(False, 5), (True, 15)])
def test_a_silent_router_is_killed_while_another_answers(monkeypatch, replace_front, expected):
    def cluster():
        checks.append(None)
        return SimpleNamespace(routers=routers[:1], workers=[])

    monkeypatch.setattr(watch, "POLL_SECONDS", 0)
    checks, front, routers = [], FakeChild("front end", 1), [FakeChild("first", 2), FakeChild("second", 3)]
    if replace_front:
        front.restart_if_ended = lambda: setattr(front, "pid", 4)
    with pytest.raises(Killed, match="second"):
        watch.watch(SimpleNamespace(cluster=cluster), front, routers, [])
    assert len(checks) == expected
