"""Which cores each CPU process runs on, and with how many threads. Pure functions."""

from collections.abc import Sequence
from typing import NamedTuple

from expertd.hardware.cpus import Core

# A small virtual machine is often the siblings of one or two cores, so up to this many CPUs all get a thread.
_FEW_CPUS = 4
# Processes that share cores take over those that another leaves idle, which beats smaller shares than this.
_MIN_SHARE = 4


class CpuTopology(NamedTuple):
    """The cores that a process may run on, the fastest first."""

    cores: tuple[Core, ...]
    quota: int | None = None  # the cgroup's limit, in CPUs

    @property
    def cpus(self) -> list[int]:
        return [cpu for core in self.cores for cpu in core.cpus]

    @property
    def nodes(self) -> dict[int, tuple[Core, ...]]:
        numbers = sorted({core.node for core in self.cores})
        return {node: tuple(core for core in self.cores if core.node == node) for node in numbers}

    @property
    def default_threads(self) -> int:
        threads = len(self.cpus) if len(self.cpus) <= _FEW_CPUS else len(self.cores)
        return min(threads, self.quota or threads)


class Affinity(NamedTuple):
    """What one process gets of a host."""

    cores: tuple[Core, ...]
    threads: int
    core_offset: int  # its rank among the routers, or among the workers, that have these same cores

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset(cpu for core in self.cores for cpu in core.cpus)


def numa_domains(topology: CpuTopology, threads: int | None = None) -> list[tuple[Core, ...]]:
    """The cores of each node, or all cores as one domain where a process for each node would not pay."""
    nodes, cores = list(topology.nodes.values()), len(topology.cores)
    is_small = cores <= _MIN_SHARE or 2 * topology.default_threads < cores
    is_uneven = 2 * min(map(len, nodes)) < max(map(len, nodes))
    fits = all((threads or 0) <= len(CpuTopology(node).cpus) for node in nodes)
    return nodes if fits and not is_small and not is_uneven else [topology.cores]


def divide(topology: CpuTopology, processes: int, threads: int | None = None) -> list[Affinity]:
    """Divides a host between processes that compute at the same moment: its workers, or its routers."""
    domains = numa_domains(topology, threads)
    groups = min(processes, len(domains))
    affinities = []
    for group in range(groups):
        cores = tuple(core for index in _part(len(domains), group, groups) for core in domains[index])
        count = len(_part(processes, group, groups))
        most = _threads_on(topology, cores) // max(_MIN_SHARE, threads or 0)
        shares = max(n for n in range(1, max(most, 1) + 1) if count % n == 0)
        for index in range(count):
            # Dealing cores in turn gives each share as many fast cores, and every chiplet's link to memory.
            share = cores[index % shares :: shares]
            affinities.append(Affinity(share, threads or _threads_on(topology, share), index // shares))
    return affinities


def pinned_cpus(topology: CpuTopology, threads: int, core_offset: int = 0) -> list[int]:
    """A CPU for each thread, the main thread's first. Threads that would leave a core idle are not pinned."""
    firsts = [core.cpus[0] for core in topology.cores]
    cpus = firsts + [cpu for core in topology.cores for cpu in core.cpus[1:]]
    has_neighbours = topology.quota is not None and topology.quota < len(cpus)
    if threads != len(cpus) and (threads != len(firsts) or has_neighbours):
        return []
    first = core_offset % threads
    return cpus[first:threads] + cpus[:first]


def interleaved_nodes(topology: CpuTopology, threads: int) -> list[int]:
    """Threads that one node cannot hold read their weights from all, so as to have every node's bandwidth."""
    nodes = topology.nodes
    return list(nodes) if len(nodes) > 1 and threads > max(map(len, nodes.values())) else []


def _part(total: int, index: int, parts: int) -> range:
    """One of the nearly equal runs that make up `range(total)`."""
    return range(total * index // parts, total * (index + 1) // parts)


def _threads_on(topology: CpuTopology, cores: Sequence[Core]) -> int:
    """Their part of the host's threads, which a quota may make fewer than its cores."""
    return max(topology.default_threads * len(cores) // len(topology.cores), 1)
