"""How often a router asks a worker how it is."""

import math
from types import SimpleNamespace

import pytest

from expertd.links.store import RendezvousStore
from expertd.router.cluster import admission
from expertd.router.cluster.member import Member
from expertd.rpc.stats import ExpertStats, WorkerStats


def warm_member(store):
    control = SimpleNamespace(
        stats=lambda: WorkerStats(placement=1), experts=lambda: ExpertStats([], [], [], [True], 1)
    )
    member = Member("worker", 0, "", "cpu", None, control, store)
    member.refresh()
    return member


def test_an_idle_router_asks_a_ready_worker_every_6_5_seconds():
    member = warm_member(None)
    due = [
        admission.is_heartbeat_due(member, member.refreshed + later, active=False)
        for later in (0.5, 6.4, 6.6)
    ]
    assert due == [False, False, True]


def test_a_worker_that_is_not_ready_is_asked_every_time():
    member = Member("worker", 0, "", "cpu", None, None, None)
    assert admission.is_heartbeat_due(member, member.refreshed, active=False)


@pytest.mark.parametrize(
    ("news", "busy", "called", "expected"),
    [([], [], [], []), ([1, 5], [], [], [1, 5]), ([1], [3, 4], [9], [1, 3, 4, 9])],
)
def test_work_or_news_brings_a_heartbeat_at_once(news, busy, called, expected):
    class Store(RendezvousStore):
        beat = 0

        def wait_closed(self, timeout):
            self.beat += 1
            if self.beat in called:
                member.count_round_trip(0)
            if self.beat in news:
                self.deliver("news", b"")
            return self.beat > 12

    store, asked = Store(), []
    member = warm_member(store)
    member.refreshed = math.inf  # so that time alone brings none
    membership = SimpleNamespace(refresh=lambda _: asked.append(store.beat), present=lambda: [member])
    admission.Admission("", membership, *[None] * 6, lambda: store.beat not in busy).watch(member)
    assert asked == expected
