"""The cores of each process that `expertd serve` starts."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from expertd.hardware.cpu_affinity import Affinity, CpuTopology, divide
from expertd.hardware.cpus import format_cpu_list
from expertd.hardware.topology import DeviceLayout, router_name


class CoreLayout(NamedTuple):
    """Routers and workers take turns, so each kind divides the whole host. A process on a GPU has None."""

    topology: CpuTopology
    routers: list[Affinity | None]
    workers: list[Affinity | None]

    @classmethod
    def of(cls, topology: CpuTopology, layout: DeviceLayout, threads: int | None) -> Self:
        def divided(devices: Sequence[str]) -> list[Affinity | None]:
            affinities = iter(divide(topology, devices.count("cpu"), threads))
            return [next(affinities) if device == "cpu" else None for device in devices]

        return cls(topology, divided(layout.routers), divided(layout.workers))

    def confinement(self, affinity: Affinity | None) -> frozenset[int]:
        """The CPUs that a process must keep to, or none if it may use all."""
        return affinity.cpus if affinity and len(affinity.cores) < len(self.topology.cores) else frozenset()

    def describe(self) -> list[str]:
        """A line for each CPU process, unless they all have every core."""
        if not any(map(self.confinement, self.routers + self.workers)):
            return []
        named = [(router_name(index, len(self.routers)), one) for index, one in enumerate(self.routers)]
        named += [(f"worker {index}", one) for index, one in enumerate(self.workers)]
        return [f"{name} has {self._describe(one)}" for name, one in named if one]

    def _describe(self, affinity: Affinity) -> str:
        plural = "s" if affinity.threads > 1 else ""
        text = f"{affinity.threads} thread{plural} on CPUs {format_cpu_list(affinity.cpus)}"
        if len(self.topology.nodes) == 1:
            return text
        nodes = {core.node for core in affinity.cores}
        return f"{text} (NUMA node{'s' if len(nodes) > 1 else ''} {format_cpu_list(nodes)})"
