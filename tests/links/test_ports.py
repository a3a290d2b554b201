"""--link-ports."""

import contextlib
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch

from expertd.links import gloo_listener, process_groups
from expertd.links.base import LinkError
from expertd.links.store import RendezvousStore
from expertd.rpc.auth import ClusterAuth
from expertd.rpc.server import RpcServer
from expertd.runtime import ports
from expertd.runtime.addresses import Address, bind
from expertd.runtime.errors import ExpertdError
from expertd_client import Client
from tests.support.networks import Network, require_namespaces
from tests.support.servers import Command, Server
from tests.support.waiting import wait_for

HOST = "127.0.0.1"


@pytest.fixture
def only_port(monkeypatch):
    with bind(Address(HOST, 0), listen=False) as reserved:
        port = reserved.getsockname()[1]
        monkeypatch.setattr(ports, "_allowed", range(port, port + 1))
        yield port


def listening(process):
    return {one.laddr.port for one in process.net_connections("tcp") if one.status == psutil.CONN_LISTEN}


def test_a_device_holds_its_port_until_it_is_garbage_and_an_exhausted_range_is_explained(only_port):
    before = listening(psutil.Process())
    cycle = [process_groups._create_device(HOST)]
    cycle.append(cycle)
    assert listening(psutil.Process()) - before == {only_port}
    message = f"no port of --link-ports {only_port}-{only_port} is free"
    with pytest.raises(LinkError, match=message):  # which ends no process
        process_groups._create_device(HOST)
    with pytest.raises(ExpertdError, match=message):
        RpcServer(Address(HOST, 0), "", ClusterAuth())
    del cycle
    assert process_groups._create_device(HOST)


def test_a_pair_on_ports_of_the_range_carries_messages(monkeypatch):
    def relay(source, target):
        for key, value in source.outgoing():
            target.deliver(key, value)

    with bind(Address(HOST, 0), listen=False) as one, bind(Address(HOST, 0), listen=False) as other:
        monkeypatch.setattr(ports, "_allowed", [one.getsockname()[1], other.getsockname()[1]])
        before, stores = listening(psutil.Process()), [RendezvousStore(), RendezvousStore()]
        with ThreadPoolExecutor(4) as threads, contextlib.ExitStack() as stack:
            for store, peer in (stores, stores[::-1]):
                stack.callback(store.close, "the test is over")
                threads.submit(relay, store, peer)
            router, worker = threads.map(process_groups.GlooPair, stores, [0, 1], [HOST] * 2)
        assert listening(psutil.Process()) - before == set(ports._allowed)
        received = torch.zeros(3)
        worker.finish([worker.receive(received), router.send(torch.ones(3))])
        assert received.tolist() == [1, 1, 1]


def test_a_device_that_ignores_our_socket_is_refused():
    with (
        socket.create_server((HOST, 0)) as listener,
        pytest.raises(ExpertdError, match="this build of torch"),
        gloo_listener.listening_on(listener),
    ):
        pass


@pytest.mark.slow
def test_every_connection_between_processes_goes_to_a_port_of_the_range(tiny, tmp_path):
    """One link is within a host, and one is between two."""

    def generate():
        direct = httpx.HTTPTransport()
        with Client(server.url, retries=0, timeout=120, transport=direct) as client:
            wait_for(
                lambda: [(one.link, one.state) for one in client.cluster().workers] == [("gloo", "ready")] * 2
            )
            return client.complete("a", max_tokens=8, ignore_eos=True).usage.completion_tokens

    require_namespaces()
    env = {"EXPERTD_CLUSTER_TOKEN": "sesame", "EXPERTD_THREADS": "1"}
    with Network(tmp_path) as network:
        here, there = network.add("here"), network.add("there")
        options = "--workers=1", "--link=gloo", f"--host={here.address}", f"--listen={here.address}:7000"
        with (
            Server(
                tiny, *options, "--link-ports=7100-7109", port=8000, env=env, prefix=here.prefix
            ) as server,
            Command(
                "worker", "--join=here:7000", "--link-ports=7200-7209", env=env, prefix=there.prefix
            ) as worker,
        ):
            server.ready()
            assert network.inside(generate) == 8, worker.output
            # A worker listens for gRPC and for its link, and the router for each link.
            for host, allowed, least in [(here, range(7100, 7110), 4), (there, range(7200, 7210), 2)]:
                taken = {own for state, own, _ in host_sockets(host) if state == "LISTEN"} - {7000, 8000}
                assert taken <= set(allowed) and len(taken) >= least
            opened = {7000, *range(7100, 7110), *range(7200, 7210)}
            connections = [ends for state, *ends in host_sockets(there) if state == "ESTAB"]
            assert len(connections) >= 3 and all(opened.intersection(ends) for ends in connections)


def host_sockets(host):
    """Each TCP socket's state, its port, and its peer's."""
    listed = subprocess.run([*host.prefix, "ss", "-Htan"], check=True, capture_output=True, text=True).stdout
    rows = [line.split() for line in listed.splitlines()]
    return [(row[0], *(int(end.rpartition(":")[2].replace("*", "0")) for end in row[3:5])) for row in rows]
