"""The choice of cores and threads, on recorded machines."""

import logging
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from expertd.config.commands import ServeConfig
from expertd.hardware import host
from expertd.hardware.cpu_affinity import CpuTopology, divide, interleaved_nodes, pinned_cpus
from expertd.hardware.cpus import Core, format_cpu_list, parse_cpu_list
from expertd.hardware.numa import interleave_memory
from expertd.supervisor import dry_run, survey
from expertd.supervisor.cores import CoreLayout
from tests.support.topologies import MACHINES, Machine, halves


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def read(root, cpus):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda pid: set(cpus))
        return host.cpu_topology(root)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    roots = {name: write(tmp_path_factory.mktemp(name), one.files()) for name, one in MACHINES.items()}
    return lambda name, cpus=None: read(roots[name], cpus or MACHINES[name].cpus)


@pytest.fixture
def served(monkeypatch):
    """The threads and CPUs of each worker that `serve` would start."""

    def workers(topology, **options):
        monkeypatch.setattr(survey, "cpu_topology", lambda: topology)
        config = ServeConfig(model="", devices=["cpu"], **options)
        cores = CoreLayout.of(topology, survey.survey(config).layout, config.threads)
        assert cores.routers[0].cpus == set(topology.cpus)
        return [f"{one.threads} on {format_cpu_list(one.cpus)}" for one in cores.workers]

    return workers


def plain(cores):
    return CpuTopology(tuple(Core((cpu,), 0) for cpu in range(cores)))


@pytest.mark.parametrize(
    ("name", "threads", "workers"),
    [
        ("epyc-7451", 48, [f"6 on {cpus}" for cpus in MACHINES["epyc-7451"].nodes]),
        ("epyc-9375f", 64, ["32 on 0-31", "32 on 32-63"]),
        ("threadripper-3960x", 24, ["12 on 0-11,24-35", "12 on 12-23,36-47"]),
        ("dell-r710", 8, ["4 on 0-14:2", "4 on 1-15:2"]),
        ("core-ultra-185h", 16, ["8 on 0,3-5,8-9,12-20:2", "8 on 1-2,6-7,10-11,13-21:2"]),
        ("huawei-xa320", 128, ["32 on 0-31", "32 on 32-63", "32 on 64-95", "32 on 96-127"]),
    ],
)
def test_the_default_is_a_thread_a_core_and_a_worker_a_node(recorded, served, name, threads, workers):
    assert (recorded(name).default_threads, served(recorded(name))) == (threads, workers)


@pytest.mark.parametrize("name", MACHINES)
def test_a_worker_pins_one_thread_to_each_of_its_cores_and_keeps_its_memory_there(recorded, name):
    topology, pinned = recorded(name), []
    for one in divide(topology, max(len(topology.nodes), 2)):
        own = recorded(name, one.cpus)
        assert (own.cores, interleaved_nodes(own, one.threads)) == (one.cores, [])
        pinned += pinned_cpus(own, one.threads, one.core_offset)
    assert sorted(pinned) == sorted(core.cpus[0] for core in topology.cores)


@pytest.mark.parametrize("name", MACHINES)
def test_any_number_of_workers_uses_every_core_and_shares_all_or_none(recorded, name):
    topology = recorded(name)
    assert divide(topology, 0) == []
    for count in [*range(1, 20), 200]:
        workers = divide(topology, count)
        shares = {one.cpus for one in workers}
        assert len(set(workers)) == count  # Those with the same cores differ in their offset.
        assert sorted(cpu for share in shares for cpu in share) == sorted(topology.cpus)
        assert all(one.threads == len(one.cores) >= 4 for one in workers)


@pytest.mark.parametrize(
    ("name", "options", "workers"),
    [
        ("epyc-9375f", {"workers": 0}, []),
        ("epyc-9375f", {"workers": 1}, ["64 on 0-63"]),
        ("epyc-9375f", {"workers": 3}, ["32 on 0-31", "16 on 32-62:2", "16 on 33-63:2"]),
        ("epyc-7451", {"workers": 2}, ["24 on 0-23,48-71", "24 on 24-47,72-95"]),
        ("dell-r710", {"workers": 4}, 2 * ["4 on 0-14:2"] + 2 * ["4 on 1-15:2"]),
        ("epyc-9375f", {"threads": 8}, ["8 on 0-31", "8 on 32-63"]),
        ("epyc-9375f", {"threads": 32, "workers": 4}, 2 * ["32 on 0-31"] + 2 * ["32 on 32-63"]),
        ("epyc-7451", {"threads": 48}, 2 * ["48 on 0-95"]),  # which no node could hold
    ],
)
def test_options_keep_their_meaning(recorded, served, name, options, workers):
    assert served(recorded(name), **options) == workers


@pytest.mark.parametrize(
    ("name", "cpuset", "quota", "workers"),
    [
        ("epyc-9375f", "32-47", None, ["8 on 32-46:2", "8 on 33-47:2"]),
        ("epyc-9375f", "24-39", None, ["8 on 24-31", "8 on 32-39"]),
        ("epyc-9375f", "31-46", None, ["8 on 31-45:2", "8 on 32-46:2"]),  # One core is no node.
        ("epyc-9375f", "30-33", None, 2 * ["4 on 30-33"]),
        ("epyc-7451", "0,48", None, 2 * ["2 on 0,48"]),
        ("epyc-7451", "0-3,48-51", None, 2 * ["4 on 0-3,48-51"]),
        ("epyc-9375f", "0-63", 3, 2 * ["3 on 0-63"]),
        ("huawei-xa320", "0-127", 16, ["8 on 0-126:2", "8 on 1-127:2"]),
        ("epyc-9375f", "0-63", 48, ["24 on 0-31", "24 on 32-63"]),
    ],
)
def test_a_container_keeps_to_its_cpuset_and_quota(recorded, served, name, cpuset, quota, workers):
    assert served(recorded(name, parse_cpu_list(cpuset))._replace(quota=quota)) == workers


@pytest.mark.parametrize("cores", [1, 2, 4, 7])
def test_on_few_cores_every_process_has_all_and_main_threads_differ(cores):
    first, second = divide(topology := plain(cores), 2)
    assert first.cpus == second.cpus == set(range(cores))
    assert pinned_cpus(topology, first.threads, first.core_offset) == [*range(cores)]
    assert pinned_cpus(topology, second.threads, second.core_offset) == [*range(1, cores), 0]


def test_threads_are_pinned_only_if_they_take_every_core(recorded):
    topology = recorded("dell-r710")
    assert [pinned_cpus(topology, threads) for threads in (8, 16)] == [[*range(8)], [*range(16)]]
    assert [pinned_cpus(topology, threads) for threads in (7, 9, 17)] == [[], [], []]
    assert pinned_cpus(topology._replace(quota=8), 8) == []


def test_threads_that_span_nodes_interleave_their_memory(recorded):
    topology = recorded("threadripper-3960x")
    assert [interleaved_nodes(topology, threads) for threads in (24, 12)] == [[1, 2], []]
    assert interleaved_nodes(plain(8), 16) == []


@pytest.mark.parametrize(
    "files",
    [
        {"sys/devices/cpu_atom/cpus": "0-5\n"},
        {f"sys/devices/system/cpu/cpu{n}/cpu_capacity": "1024\n" if n > 5 else "280\n" for n in range(8)},
    ],
)
def test_main_threads_get_the_fast_cores(tmp_path, files):
    workers = divide(read(write(tmp_path, files), range(8)), 2)
    assert [pinned_cpus(CpuTopology(one.cores), 4, one.core_offset)[0] for one in workers] == [6, 7]


FOUR_NODES = Machine(["0", "1", "2", "3"], distances=MACHINES["huawei-xa320"].distances)


@pytest.mark.parametrize(
    ("files", "nodes"),
    [
        ({}, [0, 0, 0, 0]),
        (Machine(["", "0-1", "", "2-3"]).files(), [1, 1, 3, 3]),  # nodes of memory alone, as with CXL
        (Machine(["0,2"]).files(), [0, 0, 0, 0]),  # CPUs of no node
        (FOUR_NODES._replace(has_memory="1-2").files(), [1, 1, 2, 2]),
        (FOUR_NODES.files() | {"proc/self/status": "Mems_allowed_list:\t0,3\nNext:\t1\n"}, [0, 0, 3, 3]),
        (dict.fromkeys(Machine(["0-1", "2-3"], halves(2)).files(), "?\n"), [0, 0, 0, 0]),
    ],
)
def test_every_core_gets_a_node_with_memory(tmp_path, files, nodes):
    topology = read(write(tmp_path, files), range(4))
    assert topology.cores == tuple(Core((cpu,), node) for cpu, node in enumerate(nodes))


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="its system calls are not known")
def test_the_kernel_takes_the_memory_policy_and_an_earlier_one_stays(caplog):
    def policy_after(*requests):
        def ask():
            for nodes in requests:
                interleave_memory(nodes)
            return Path("/proc/thread-self/numa_maps").read_text().split()[1]

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(ask).result()

    if not Path("/proc/thread-self/numa_maps").exists() or policy_after([]) != "default":
        pytest.skip("this system has no NUMA policies, or has set one")
    node = host.cpu_topology().cores[0].node
    with caplog.at_level(logging.WARNING, "expertd"):
        policy = policy_after([node])
        if caplog.records:
            pytest.skip("this system refuses NUMA policies")
        assert policy == policy_after([node], [1000]) == f"interleave:{node}"
        assert not caplog.records
        assert policy_after([1000]) == "default"
    assert "refuses to interleave" in caplog.text


def test_the_plan_names_each_processs_cores_unless_all_have_all(recorded, monkeypatch, capsys, tiny):
    def plan_on(topology):
        for module in (survey, dry_run):
            monkeypatch.setattr(module, "cpu_topology", lambda: topology)
        dry_run.print_plan(ServeConfig(model=str(tiny), devices=["cpu"], dry_run=True))
        return capsys.readouterr().out.splitlines()

    *_, router, first, second, last = plan_on(recorded("dell-r710"))
    assert router == "Router has 8 threads on CPUs 0-15 (NUMA nodes 0-1)."
    assert first == "Worker 0 has 4 threads on CPUs 0-14:2 (NUMA node 0)."
    assert second == "Worker 1 has 4 threads on CPUs 1-15:2 (NUMA node 1)."
    assert last.startswith("It fits whole.")
    assert not any("CPUs" in line for line in plan_on(plain(4)))
