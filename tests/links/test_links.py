"""Each link between a router's dispatcher and a worker's service, over real sockets."""

import contextlib
import copy
import itertools
import math
import threading
import time
from dataclasses import replace
from datetime import timedelta
from queue import SimpleQueue

import numpy as np
import psutil
import pytest

from expertd.links import gloo, process_groups, rendezvous
from expertd.links.base import SUMS_OFFERED, Header, LinkError, Version
from expertd.links.frames import FrameLayout
from expertd.links.local import LocalLink
from expertd.router.cluster.member import Member
from expertd.router.cluster.membership import Membership
from expertd.router.cluster.placer import Placer
from expertd.router.cluster.remote import RemoteControl
from expertd.router.cluster.speeds import compare
from expertd.router.dispatch.failover import Failover
from expertd.router.placement.quotas import Speed, quotas
from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import open_channel
from expertd.rpc.server import RpcServer
from expertd.runtime.addresses import Address
from expertd.runtime.errors import Unavailable
from expertd.worker.service import WorkerService
from expertd.worker.worker import Worker
from expertd_kernels import Owners, WeightedShare
from expertd_protos import worker_pb2_grpc
from tests.support.engines import Parts, placed
from tests.support.kernels import cpu_kernels, floats
from tests.support.waiting import wait_for

X = floats(np.random.default_rng(0), 9000, 60)


def weighted(x, pairs):
    """Each pair is a token of its own, so the reply has a term for each."""
    count = len(pairs[0])
    return WeightedShare(x, np.int32(pairs), np.arange(count, dtype=np.int32), np.ones(count, np.float32))


def answers_as_a_local_link(link, worker, layer, share):
    local = LocalLink(worker.executor)
    local.post(layer, share, False)
    return np.array_equal(link.collect(), local.collect())


ONE_PAIR = weighted(X[:1], [[0], [0]])


@pytest.fixture(scope="module")
def parts(tiny):
    return Parts(tiny)


@pytest.fixture(params=["shm", "gloo"])
def connect(request, parts):
    """Makes a member, whose worker has loaded nothing."""

    def make(worker=None):
        worker = worker or Worker(parts.checkpoint, parts.layers, parts.kernels)
        server = RpcServer(Address("127.0.0.1", 0), "expertd.v1.Worker", ClusterAuth())
        worker_pb2_grpc.add_WorkerServicer_to_server(WorkerService(worker, "127.0.0.1", print), server.grpc)
        server.grpc.start()
        stack.callback(server.stop)
        control = RemoteControl(
            stack.enter_context(open_channel(server.address, ClusterAuth())), "", ClusterAuth()
        )
        store = control.open_store()
        stack.callback(store.close, "the test is over")
        link = rendezvous.connect(request.param, store, parts.dispatcher, "127.0.0.1")
        return Member(f"worker-{next(numbers)}", 0, "", "cpu", link, control, store)

    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        yield make
    wait_for(lambda: "link" not in [thread.name for thread in threading.enumerate()])


def dispatcher_of(parts, *present):
    return placed(parts.kernels, parts.layers, present)


def call(dispatcher, ids):
    ids = np.int32(ids).reshape(-1, 2)
    with Failover(dispatcher).attempt() as experts:
        return experts.submit(1, X[: len(ids)], ids, np.full(ids.shape, 0.5, np.float32)).result()


def test_any_routing_gives_the_local_result(parts, connect):
    busy, idle = connect(), connect()
    dispatcher = dispatcher_of(parts, busy, idle)
    for ids in [[], [[-1, -1]], [[2, 2]] * 50, *[[[0, 4]]] * 100]:
        assert (call(dispatcher, ids) == call(parts.dispatcher, ids)).all()
    assert idle.control.stats().rows == 0
    for tokens in (9000, 1, 9000, 9000, 2):  # more than any buffer so far, and then less
        ids = np.random.default_rng(0).integers(-1, 8, (tokens, 2))
        assert (call(dispatcher, ids) == call(parts.dispatcher, ids)).all()


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("released", [False, True])
def test_the_bits_do_not_depend_on_who_sums_what(parts, connect, monkeypatch, narrow, released):
    if released:  # Neither such a worker nor such a router knows the key, and both ends speak as it does.
        monkeypatch.setattr(rendezvous, "SUMS_OFFERED", "")
    members, rng = [connect() for _ in range(3)], np.random.default_rng(1)
    assert {member.store.has(SUMS_OFFERED) for member in members} == {not released}
    ids = rng.integers(-1, 8, (41, 6), np.int32)
    weights = floats(rng, 41, 6) * np.float32(10) ** rng.integers(-1, 1, (41, 6)).astype(np.float32)
    weights[:9] *= np.float32(10) ** rng.integers(-20, 20, (9, 6))  # too far apart for one term, or a double
    x = X[:41].copy()
    x[40, 3] = np.inf
    expected = replace(parts.dispatcher, narrow=narrow).submit(1, x, ids, weights).result()
    assert np.isfinite(expected[:40]).all() and np.isnan(expected[40]).all()
    for count in (1, 2, 3):
        dispatcher = placed(parts.kernels, parts.layers, members[:count], narrow)
        assert dispatcher.submit(1, x, ids, weights).result().tobytes() == expected.tobytes()


def test_a_reply_has_one_term_a_token_and_a_narrow_request_half_the_bytes(parts, connect):
    link, ids = connect().link, np.int32([range(8)] * 20)
    (share,) = parts.kernels.deal(
        X[:20], ids, np.full(ids.shape, 0.125, np.float32), Owners(np.zeros(8, np.int32)), 1
    )
    link.post(1, share, True)
    assert link.collect()[:, 0].tolist() == list(range(20))
    assert FrameLayout.of(link._frames.header, parts.layers[1].shape).request_bytes == 20 * 61 * 2 + 160 * 16


def test_a_worker_computes_an_expert_that_is_not_its_own_cold_and_loads_it_later(parts, connect):
    member = connect(worker := Worker(parts.checkpoint, parts.layers, parts.kernels))
    member.control.load([(0, 1), (1, 1)])
    for _ in range(2):
        member.link.post(0, ONE_PAIR, False)
        assert answers_as_a_local_link(member.link, parts.workers[0], 0, ONE_PAIR)
        assert worker.stats().cold_bytes == parts.layers[0].experts[0].nbytes
        worker.housekeeping(0)
    stats = member.control.stats()
    assert (stats.resident_experts, stats.hits, stats.misses, stats.rows) == (3, 1, 1, 2)
    member.control.load([(1, 1)])
    assert member.control.stats().resident_experts == 1


@pytest.fixture
def warm(parts, connect, monkeypatch):
    """A member with half of layer 1 resident, its worker, and the calls that Python has computed."""
    worker, computed = Worker(parts.checkpoint, parts.layers, parts.kernels), []
    worker.load([(1, expert) for expert in range(4)])
    compute = worker.executor.compute
    monkeypatch.setattr(worker.executor, "compute", lambda *call: computed.append(call) or compute(*call))
    return connect(worker), worker, computed


@pytest.mark.parametrize("connect", ["shm"], indirect=True)
@pytest.mark.parametrize("narrow", [False, True])
def test_python_sees_only_the_first_call_of_a_size_and_the_misses(parts, warm, narrow):
    member, worker, computed = warm

    def reaches_python(share):
        before, local = len(computed), LocalLink(parts.workers[0].executor)
        for link in (member.link, local):
            link.post(1, share, narrow)
        assert np.array_equal(member.link.collect(), local.collect())
        return len(computed) > before

    def two_pairs(row, experts):
        return weighted(X[row : row + 1], [[0, 0], experts])

    assert [reaches_python(two_pairs(row, [row, 3])) for row in range(4)] == [True, False, False, False]
    assert (worker.stats().hits, worker.stats().rows) == (7, 8)
    assert worker.experts().rows[8:12] == [1, 1, 1, 5]
    assert reaches_python(weighted(X, [range(9000), [0] * 9000]))  # which brings other memory
    assert [reaches_python(two_pairs(row, [0, 1])) for row in range(2)] == [True, False]
    worker.load([(1, 0), (1, 2)])  # another expert's bytes may now lie where that one's did
    assert reaches_python(two_pairs(0, [0, 1])) and worker.stats().misses == 1
    assert reaches_python(two_pairs(0, [0, 2]))  # the eviction policy hears of calls after a miss


@pytest.mark.parametrize("connect", ["shm"], indirect=True)
def test_a_native_call_waits_for_the_cache_and_counts_as_a_turn(parts, warm):
    member, worker, computed = warm
    lock = worker._cache.lock
    for _ in range(3):
        turns = lock.turns
        member.link.post(1, ONE_PAIR, False)
        member.link.collect()
    assert len(computed) == 1 and lock.turns == turns + 1 and not lock.holder
    with lock:
        member.link.post(1, ONE_PAIR, False)
        wait_for(lambda: lock.waiting)
    assert answers_as_a_local_link(member.link, parts.workers[0], 1, ONE_PAIR)


@pytest.mark.parametrize("connect", ["shm"], indirect=True)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pairs": np.int32([[0], [8]])}, "no expert 8"),
        ({"pairs": np.int32([[1], [0]])}, "row 1 is outside"),
        ({"tokens": np.int32([-1])}, "token -1 is outside"),
    ],
)
def test_a_native_end_leaves_a_bad_share_to_python(warm, change, cause):
    member = warm[0]
    member.link.post(1, ONE_PAIR, False)
    member.link.collect()
    member.link.post(1, ONE_PAIR._replace(**change), False)
    with pytest.raises(LinkError, match="closed the link"):
        member.link.collect()
    assert member.store.wait_closed(10) and cause in member.store.reason
    with pytest.raises(LinkError):
        member.link.post(1, ONE_PAIR, False)


def test_calls_on_either_side_of_a_full_buffer_give_the_local_result(parts, connect, monkeypatch):
    monkeypatch.setattr(gloo, "QUICK_CALLS", 4)
    member, room = connect(), gloo.EAGER_BYTES - 64
    replies = [(3, room // (62 * 4) + more) for more in (-1, 0, 1)]
    requests = [(room // (60 * 4 + 16) + more,) * 2 for more in (-1, 0, 1)]
    for rows, pairs in [*replies, *requests, (3, 3)] * 12:  # and past the receives that were posted ahead
        share = weighted(X[:rows], [np.arange(pairs) % rows, np.arange(pairs) % 8])
        member.link.post(1, share, False)
        assert answers_as_a_local_link(member.link, parts.workers[0], 1, share)


@pytest.mark.parametrize("connect", ["gloo"], indirect=True)
def test_only_a_link_that_has_been_quick_gives_a_call_a_timeout(parts, connect, monkeypatch):
    def is_eager(share=ONE_PAIR, *, quick=True):
        monkeypatch.setattr(gloo, "_QUICK_SECONDS", math.inf if quick else 0)
        link.post(0, share, False)
        eager = link._call.eager
        assert answers_as_a_local_link(link, worker, 0, share)
        return eager

    monkeypatch.setattr(gloo, "QUICK_CALLS", 2)
    worker = Worker(parts.checkpoint, parts.layers, parts.kernels)
    link, probe = connect(worker).link, weighted(X[:1], [[0], [-1]])
    assert not any(is_eager(probe) for _ in range(3))  # probes do not count
    assert not any(is_eager(quick=quick) for quick in (False, True, False, True, True))
    assert is_eager()
    assert not is_eager(probe)  # or a newcomer's link would seem slower than this one

    release = threading.Event()
    monkeypatch.setattr(gloo, "EAGER_TIMEOUT", timedelta(milliseconds=10))
    monkeypatch.setattr(worker.executor, "compute", lambda *_: release.wait())
    with pytest.raises(LinkError, match="Timed out"):
        is_eager()
    release.set()


def test_a_worker_tells_its_routers_when_its_placement_changes(connect):
    member = connect()
    wait_for(lambda: member.store.take("news"))  # of the link itself
    assert not member.store.take("news")
    member.control.load([(0, 1)])
    wait_for(lambda: member.store.take("news"))


@pytest.mark.slow
def test_a_link_outlasts_a_silence_longer_than_its_timeouts(parts, connect, monkeypatch):
    for module in (process_groups, rendezvous.shm):
        monkeypatch.setattr(module, "RENDEZVOUS_TIMEOUT", 1.0)
    dispatcher = dispatcher_of(parts, connect())
    time.sleep(2)
    assert (call(dispatcher, [[0, 1]]) == call(parts.dispatcher, [[0, 1]])).all()


def test_a_link_listens_only_on_the_address_it_was_given(connect):
    connect()
    sockets = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("connect", "eager"),
    [("shm", False), ("gloo", False), ("gloo", True)],
    indirect=["connect"],
)
def test_losing_a_stuck_worker_wakes_the_router_and_sends_its_rows_to_the_other(
    parts, connect, eager, monkeypatch
):
    if eager:
        monkeypatch.setattr(gloo, "QUICK_CALLS", 0)
        monkeypatch.setattr(gloo, "EAGER_TIMEOUT", timedelta(days=1))  # only the abort can wake it
    stuck, release = Worker(parts.checkpoint, parts.layers, parts.kernels), threading.Event()
    stuck.executor.compute = lambda *_: (lost.store.close("no heartbeat"), release.wait())
    lost, sound = connect(stuck), connect()
    dispatcher = dispatcher_of(parts, lost, sound)
    ids = [[0, 1], [2, 7]]
    assert (call(dispatcher, ids) == call(parts.dispatcher, ids)).all()
    assert sound.control.stats().rows == 4  # its own pairs were not sent again
    release.set()  # its late reply goes nowhere
    assert (call(dispatcher, ids) == call(parts.dispatcher, ids)).all()
    sound.store.close("killed")
    with pytest.raises(Unavailable, match="killed"):
        call(dispatcher, ids)


@pytest.mark.parametrize(("pairs", "cause"), [([[0], [8]], "no expert 8"), ([[1], [0]], "row 1 is outside")])
def test_a_bad_share_ends_the_link_with_its_cause(connect, pairs, cause):
    member = connect()
    member.link.post(0, weighted(X[:1], pairs), False)
    with pytest.raises(LinkError):
        member.link.collect()
    assert member.store.wait_closed(10) and cause in member.store.reason


@pytest.mark.parametrize(
    "change",
    [{"version": 9}, {"epoch": 8}, {"call": 2}, {"layer": 2}, {"rows": 0}, {"rows": 2}, {"pairs": 2**31}],
)
def test_a_bad_header_is_refused(parts, change):
    before = Header.before_first(7)
    header = before.next(0, ONE_PAIR, Version.SUMS)
    assert before.read_next(header.pack(), parts.dispatcher.shapes) == header
    with pytest.raises(LinkError):
        before.read_next(header._replace(**change).pack(), parts.dispatcher.shapes)


def test_measuring_finds_a_slow_worker_and_changes_no_count(parts, connect, monkeypatch):
    slow = Worker(parts.checkpoint, parts.layers, copy.copy(cpu_kernels()))
    experts = slow.executor.kernels.experts
    monkeypatch.setattr(
        slow.executor.kernels, "experts", lambda *arguments: time.sleep(0.05) or experts(*arguments)
    )
    members = [connect(), connect(slow)]
    before = [member.control.stats() for member in members]

    def quotas_at(speeds):
        return quotas(speeds, [16, 16], 16, 0)

    assert quotas_at(
        compare(members, Membership([8, 8], 2), parts.dispatcher, quotas_at, afresh=False)
    ).tolist() == [16, 0]
    assert [member.control.stats() for member in members] == before


def test_a_new_router_moves_nothing_while_a_warm_pool_finds_it(parts, connect, monkeypatch):
    present, members, put_off = [connect(), connect()], Membership([8, 8], 1), SimpleQueue()
    monkeypatch.setattr("expertd.router.cluster.placer._DISCOVERY_SECONDS", 1000)
    placer = Placer(members, parts.dispatcher)
    monkeypatch.setattr(placer, "_place_in", put_off.put)
    for layer, member in enumerate(present):
        member.control.load([(n, expert) for n in range(2) for expert in range(layer, 8, 2)])
        member.refresh()
        members.set_speeds({member: Speed()})
        members.add(member)
        assert put_off.get(timeout=60) > 0 and not placer.placements
    placer.rebalance()
    assert placer.placements == 1
    assert [member.control.stats().placement for member in present] == [1, 1]
