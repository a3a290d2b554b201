"""How often a router asks a worker how it is."""

from types import SimpleNamespace

import pytest

from expertd.links.store import RendezvousStore
from expertd.router.cluster import admission
from expertd.router.cluster.member import Member
from expertd.rpc.stats import WorkerStats


def refreshed_at(monkeypatch, news, busy=(), called=()):
    """The beats, of 40, at which it asks. Time is simulated."""
    store, asked, clock = RendezvousStore(), [], SimpleNamespace(beat=0)
    control = SimpleNamespace(stats=lambda: asked.append(clock.beat) or WorkerStats())
    member = Member("worker", 0, "", "cpu", None, control, store, placed=[True])

    def wait_closed(seconds):
        clock.beat += 1
        member.round_trips += clock.beat in called
        if clock.beat in news:
            store.deliver("news", b"")
        return clock.beat > 40

    monkeypatch.setattr(store, "wait_closed", wait_closed)
    for module in ("admission", "member"):
        monkeypatch.setattr(
            f"expertd.router.cluster.{module}.time", SimpleNamespace(monotonic=lambda: clock.beat / 2)
        )
    members = SimpleNamespace(refresh=Member.refresh, present=lambda: [member])
    admission.Admission("", members, *[None] * 6, lambda: clock.beat not in busy).watch(member)
    return asked


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ({"news": [1]}, [1, 15, 29]),
        ({"news": [1, 5]}, [1, 5, 19, 33]),
        ({"news": [1], "busy": [3, 4], "called": [9]}, [1, 3, 4, 9, 23, 37]),
        ({"news": []}, list(range(1, 41))),  # an older worker
    ],
)
def test_it_asks_seldom_unless_there_is_work_or_news(monkeypatch, events, expected):
    assert refreshed_at(monkeypatch, **events) == expected
