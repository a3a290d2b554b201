"""Runs the compose file's own commands and environment, each service on a host of its own."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from expertd_client import Client, ExpertdError
from tests.support.chaos import traffic
from tests.support.deploy import compose_services
from tests.support.networks import Network, require_namespaces
from tests.support.servers import Command
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


class Project:
    def __init__(self, network, model, folder):
        self.network, self.hosts, self.commands = network, {}, {}
        self._services = compose_services({"MODEL": str(model)})
        self._volume = {"EXPERTD_CLUSTER_TOKEN_FILE": str(folder / "cluster-token")}

    def up(self, name, prepare=None):
        service, host = self._services[name.partition("-")[0]], self.network.add(name)
        if prepare:
            prepare(host)
        command = Command(*service["command"], env=service["environment"] | self._volume, prefix=host.prefix)
        self.hosts[name], self.commands[name] = host, self.network.enter_context(command)

    def healthy(self, name):
        _, program, *arguments = self._services[name.partition("-")[0]]["healthcheck"]["test"]
        command = [*self.hosts[name].prefix, Path(sys.executable).parent / program, *arguments]
        return subprocess.run(command, env={"PATH": os.environ["PATH"]}, capture_output=True).returncode == 0


def test_it_chats_scales_up_and_survives_a_cut_link(tiny, tmp_path):
    require_namespaces()

    def shares():
        with contextlib.suppress(ExpertdError):
            workers = sdk.cluster().workers
            return {worker.host: worker.experts for worker in workers if worker.state == "ready"}

    def slow_link(host):
        host.run("tc qdisc add dev eth0 root tbf rate 2mbit burst 2kb latency 1s")

    def scenario():
        wait_for(lambda: shares() == {"worker-1": 16}, 100)
        assert sdk.chat("hello", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
        assert all(map(project.healthy, ["api", "router", "worker-1"]))
        with traffic(sdk, pause=0.2) as answered:
            project.up("worker-2")
            project.up("worker-slow", slow_link)
            wait_for(lambda: shares() == {"worker-1": 8, "worker-2": 8, "worker-slow": 0})
            assert {(w.link, w.rows > 0) for w in sdk.cluster().workers if not w.experts} == {("gloo", False)}
            project.commands["worker-slow"].process.terminate()

            network.switch.run(f"ip link set {project.hosts['worker-1'].port} down")
            wait_for(lambda: shares() == {"worker-2": 16})
            count = len(answered)
            wait_for(lambda: len(answered) > count + 3)
            network.switch.run(f"ip link set {project.hosts['worker-1'].port} up")
            wait_for(lambda: shares() == {"worker-1": 8, "worker-2": 8})

            project.commands["router"].process.kill()
            project.up("router")  # at another address
            assert not project.healthy("api")
            wait_for(lambda: shares() == {"worker-1": 8, "worker-2": 8})

    with Network(tmp_path) as network:
        project = Project(network, tiny, tmp_path)
        for name in ["worker-1", "api", "router"]:
            project.up(name)
        with Client(
            f"http://{project.hosts['api'].address}:8000", retries=0, transport=httpx.HTTPTransport()
        ) as sdk:
            network.inside(scenario)
