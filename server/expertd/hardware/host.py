"""What this process may use of its host, container limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from expertd.hardware.cpu_affinity import CpuTopology
from expertd.hardware.cpus import read_cores, read_or_empty

ROOT = Path("/")


def cpu_topology(root: Path = ROOT) -> CpuTopology:
    """The cores in the calling thread's affinity mask, which a cpuset narrows too, and the CPU quota."""
    quotas = []
    for group in _cgroups("cpu", root):
        limit = _numbers(group / "cpu.max") or _numbers(
            group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        )
        if len(limit) == 2:
            quotas.append(math.ceil(limit[0] / limit[1]))
    return CpuTopology(read_cores(os.sched_getaffinity(0), root), min(quotas, default=None))


def usable_cores(root: Path = ROOT) -> int:
    """The physical cores that this process may run on, or its CPU quota if that is smaller."""
    return cpu_topology(root).default_threads


def free_memory(root: Path = ROOT) -> int:
    """Bytes that can still be allocated. The page cache counts as free."""
    free = _fields(root / "proc/meminfo")["MemAvailable:"] * 1024
    for group in _cgroups("memory", root):
        if limit := _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes"):
            stat = _fields(group / "memory.stat")
            held = sum(stat.get(name, 0) for name in ("anon", "shmem") if "anon" in stat)
            held += stat.get("total_rss", 0) + stat.get("total_shmem", 0)
            free = min(free, limit[0] - held)
    return max(free, 0)


def locality() -> str:
    """An id shared by processes that can reach each other's abstract sockets, and so share memory."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/net').readlink()}"


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and its ancestors, in version 1 or 2. Some may not be mounted."""
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _numbers(*paths: Path) -> list[int]:
    """Returns nothing where there is no limit, which the kernel writes as `max` or -1."""
    words = [word for path in paths for word in read_or_empty(path).split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, read_or_empty(path).splitlines())}
