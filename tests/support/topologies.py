"""The cores and NUMA nodes of real machines, written out as sysfs has them.

The facts are from the expected output of util-linux's lscpu tests and of hwloc's Linux tests, and from
`numactl -H` as its users posted it on GitHub. Where a source is silent, its entry says what is assumed.
"""

from typing import NamedTuple

from expertd.hardware.cpus import parse_cpu_list


class Machine(NamedTuple):
    nodes: list[str]  # the CPUs of each
    siblings: list[tuple[int, ...]] = []  # noqa: RUF012
    has_memory: str = ""  # by default every node
    distances: list[str] = []  # noqa: RUF012
    efficient: str = ""

    @property
    def cpus(self):
        return {cpu for node in self.nodes for cpu in parse_cpu_list(node)}

    def files(self):
        online = f"0-{len(self.nodes) - 1}"
        files = {"system/node/online": online, "system/node/has_memory": self.has_memory or online}
        files |= {f"system/node/node{n}/cpulist": cpus for n, cpus in enumerate(self.nodes)}
        files |= {f"system/node/node{n}/distance": row for n, row in enumerate(self.distances)}
        cores = {cpu: (cpu,) for cpu in self.cpus} | {cpu: core for core in self.siblings for cpu in core}
        for cpu, core in cores.items():
            files[f"system/cpu/cpu{cpu}/topology/thread_siblings_list"] = ",".join(map(str, core))
        if self.efficient:
            files["cpu_atom/cpus"] = self.efficient
        return {f"sys/devices/{name}": f"{text}\n" for name, text in files.items()}


def halves(cores):
    return [(core, core + cores) for core in range(cores)]


MACHINES = {
    # Two sockets of four nodes each: util-linux, lscpu-x86_64-epyc_7451.
    "epyc-7451": Machine([f"{n}-{n + 5},{n + 48}-{n + 53}" for n in range(0, 48, 6)], halves(48)),
    # Two sockets, with SMT off: a report in egandro/proxmox-cpu-affinity.
    "epyc-9375f": Machine(["0-31", "32-63"], distances=["10 32", "32 10"]),
    # NPS4, and two nodes have no memory: tavianator's report in numactl/numactl. The siblings are assumed.
    "threadripper-3960x": Machine(
        ["0-5,24-29", "6-11,30-35", "12-17,36-41", "18-23,42-47"],
        halves(24),
        has_memory="1-2",
        distances=["10 12 12 12", "12 10 12 12", "12 12 10 12", "12 12 12 10"],
    ),
    # Two Xeons, whose CPU numbers alternate: util-linux, lscpu-x86_64-dellr710.
    "dell-r710": Machine(["0,2,4,6,8,10,12,14", "1,3,5,7,9,11,13,15"], halves(8)),
    # util-linux, lscpu-x86_64-meteor_lake_hybrid. The cores without SMT are assumed to be the efficient ones.
    "core-ultra-185h": Machine(
        ["0-21"], [(0, 5), (1, 2), (3, 4), (6, 7), (8, 9), (10, 11)], efficient="12-21"
    ),
    # Two ARM sockets of two nodes each: hwloc, 128arm-2pa2n8cluster4co.
    "huawei-xa320": Machine(
        ["0-31", "32-63", "64-95", "96-127"],
        distances=["10 16 32 33", "16 10 25 32", "32 25 10 16", "33 32 16 10"],
    ),
}
