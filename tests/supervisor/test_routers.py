"""`expertd serve --routers`, and prefix affinity between them."""

import contextlib
import itertools
import re

import psutil
import pytest

from expertd.config.commands import ServeConfig
from expertd.config.values import PortRange
from expertd.runtime.addresses import Address
from expertd.runtime.errors import ExpertdError
from expertd.supervisor.main import _router_addresses
from tests.support.chaos import answer
from tests.support.models import random_tokens
from tests.support.servers import Server
from tests.support.waiting import wait_for


def addresses(port, **options):
    return _router_addresses(ServeConfig(model="", routers=3, listen=Address("::1", port), **options))


def test_routers_take_consecutive_ports_that_no_link_may_take():
    assert [one.port for one in addresses(7000, link_ports=PortRange(7003, 7099))] == [7000, 7001, 7002]
    with pytest.raises(ExpertdError, match="need ports 65534 to 65536"):
        addresses(65534)
    with pytest.raises(ExpertdError, match="7002-7099 includes a router's own port"):
        addresses(7000, link_ports=PortRange(7002, 7099))


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, "--routers=2", "--workers=2", "--threads=1", "--listen=127.0.0.1:0") as server:
        yield server.ready()


def steps(server):
    return {router.id: router.steps for router in server.sdk.cluster().routers}


def until_each_router_has_worked(server, request):
    """The front end learns that a router is ready only at its next poll."""

    def has_each_worked():
        request()
        return all(count > before[id] for id, count in steps(server).items())

    before = steps(server)
    wait_for(has_each_worked)


@pytest.mark.slow
def test_all_routers_are_ready_at_once_and_the_join_command_names_them(server):
    cluster = server.sdk.cluster()
    assert [router.ready for router in cluster.routers] == [True, True]
    assert [worker.id for worker in cluster.workers] == ["worker-0", "worker-1"]
    joins = wait_for(lambda: re.findall(r"--join (\S+)", server.output))
    assert sorted(joins) == sorted(router.address for router in cluster.routers)


@pytest.mark.slow
def test_conversations_are_spread_and_their_second_turns_are_cached(server):
    def ask(prompt, **options):
        return server.sdk.complete(prompt, max_tokens=1, **options).usage.cached_tokens

    def begin_conversation():
        firsts.append(system + random_tokens(100 + len(firsts), 32))
        cached.append(ask(firsts[-1]))

    system, firsts, cached = random_tokens(0, 64), [], []
    until_each_router_has_worked(server, begin_conversation)
    for _ in range(4):
        begin_conversation()
    assert sorted(cached) == [0, 0] + [64] * (len(firsts) - 2)  # each router computes the system prompt once
    recent = firsts[-6:]
    for first in recent[::2] + recent[1::2]:  # an order in which taking turns would miss
        assert ask(first + random_tokens(7, 20), n=2) == len(first)


@pytest.mark.slow
def test_a_killed_router_loses_no_request_and_is_replaced(server):
    def metric(name):
        return int(
            float(re.search(rf"^expertd_{name}_total (\S+)", server.http.get("/metrics").text, re.M)[1])
        )

    def ready():
        return {router.pid for router in server.sdk.cluster().routers if router.ready}

    prompt, options = random_tokens(8, 40), {"seed": 1, "ignore_eos": True, "return_token_ids": True}
    before = metric("generated_tokens")
    with contextlib.closing(server.sdk.complete_stream(prompt, max_tokens=4000, **options)) as stream:
        (home,) = wait_for(lambda: [router for router in server.sdk.cluster().routers if router.running])
        psutil.Process(home.pid).kill()
        wait_for(lambda: metric("resumed_generations"))
        count = metric("generated_tokens") - before + 20  # so the last ones are the other router's
        streamed = (token for chunk in stream for choice in chunk.choices for token in choice.token_ids)
        tokens = list(itertools.islice(streamed, count))
    assert tokens == server.sdk.complete(prompt, max_tokens=count, **options).choices[0].token_ids

    wait_for(lambda: len(ready() - {home.pid}) == 2, 200)
    assert re.search(rf"router \d \(pid {home.pid}\) was killed", server.output)
    seeds = itertools.count(1000)
    until_each_router_has_worked(server, lambda: answer(server.sdk, next(seeds), tokens=2))
