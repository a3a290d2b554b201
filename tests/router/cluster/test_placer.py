"""What the placer does about a worker that is slow to load, or that seemed slow."""

import threading

from expertd.links.local import LocalLink
from expertd.links.store import RendezvousStore
from expertd.router.cluster import placer
from expertd.router.cluster.member import Member
from expertd.worker.worker import Worker
from tests.support.engines import Parts
from tests.support.waiting import wait_for


def join(parts, name, worker=None):
    worker = worker or new_worker(parts)
    member = Member(name, 0, "", "cpu", LocalLink(worker.executor), worker, RendezvousStore())
    member.refresh()
    parts.membership.add(member)
    return member


def new_worker(parts):
    worker = Worker(parts.checkpoint, parts.layers, parts.kernels)
    worker.measure = lambda: 1e-4
    return worker


def test_a_replacement_does_not_wait_for_a_newcomer_that_is_still_loading(tiny, monkeypatch):
    monkeypatch.setattr(placer, "_PATIENCE_SECONDS", 0.01)
    parts, fetched = Parts(tiny), threading.Event()
    parts.workers[0].measure, slow = lambda: 1e-4, new_worker(parts)
    load = slow.load
    slow.load = lambda experts: fetched.wait() and load(experts)
    try:
        newcomer = join(parts, "x", slow)
        wait_for(lambda: newcomer.state == "loading")
        parts.membership.drop(parts.membership.present()[0], "it crashed")
        replacement = join(parts, "w0")
        wait_for(lambda: parts.membership.is_serving(replacement))
        assert replacement.placed.all() and newcomer.state == "loading"
    finally:
        fetched.set()
    wait_for(lambda: newcomer.state == "ready" and newcomer.placed.sum() == replacement.placed.sum() == 8)


def test_a_newcomer_whose_host_was_only_busy_gets_its_share_later(tiny, monkeypatch):
    monkeypatch.setattr(placer, "_SECOND_LOOKS", (0.2,) * 50)
    parts = Parts(tiny)
    parts.workers[0].measure, busy = lambda: 1e-4, new_worker(parts)
    busy.measure = lambda: 1.0
    newcomer = join(parts, "x", busy)
    wait_for(lambda: newcomer.state == "ready")
    assert not newcomer.placed.any()
    busy.measure = lambda: 1e-4
    wait_for(lambda: newcomer.placed.sum() == 8)
