"""Real processes on their own cores."""

import contextlib
import os
import sys

import psutil
import pytest

from tests.support.servers import Server
from tests.support.waiting import wait_for

CPUS = sorted(os.sched_getaffinity(0))[:2]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(len(CPUS) < 2, reason="it needs two CPUs")]

# Runs the command on two CPUs, each of which the supervisor takes for a NUMA node.
AS_TWO_NODES = f"""
import os, runpy, sys
from expertd.hardware import cpu_affinity, cpus, host

os.sched_setaffinity(0, {CPUS})
cpu_affinity._MIN_SHARE = 1
host.read_cores = lambda *_: tuple(cpus.Core((cpu,), node) for node, cpu in enumerate({CPUS}))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def masks(pid):
    """The affinities of a process's threads."""
    found = set()
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(ProcessLookupError):
            found.add(tuple(sorted(os.sched_getaffinity(thread.id))))
    return found


def test_each_worker_and_its_replacement_keep_to_one_node(tiny):
    def ready_workers():
        return {one.id: one.pid for one in server.sdk.cluster().workers if one.state == "ready"}

    def answer():
        return server.sdk.complete([5] * 40, max_tokens=8, temperature=0).choices[0].text

    prefix = [sys.executable, "-c", AS_TWO_NODES]
    with Server(tiny, "--devices=cpu", "--log-level=info", prefix=prefix) as server:
        server.ready()
        expected, before = answer(), ready_workers()
        assert f"worker 1 has 1 thread on CPUs {CPUS[1]} (NUMA node 1)" in server.output
        assert [masks(before[f"worker-{n}"]) for n in (0, 1)] == [{(cpu,)} for cpu in CPUS]
        assert tuple(CPUS) in masks(server.router().pid)

        psutil.Process(before["worker-1"]).kill()
        assert answer() == expected
        wait_for(lambda: ready_workers().get("worker-1") not in (None, before["worker-1"]), 60)
        assert answer() == expected
        assert masks(ready_workers()["worker-1"]) == {(CPUS[1],)}
        assert masks(server.process.pid) == masks(server.front.pid) == {tuple(CPUS)}
