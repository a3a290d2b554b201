"""A host's physical cores and NUMA nodes, as sysfs describes them. A CPU is one hardware thread of a core."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple


class Core(NamedTuple):
    cpus: tuple[int, ...]  # those of its SMT siblings that are allowed
    node: int  # the NUMA node whose memory is nearest


def read_cores(allowed: Collection[int], root: Path) -> tuple[Core, ...]:
    """The cores with an allowed CPU, the fastest first. Without sysfs, each CPU is a core of node 0."""
    folder, nodes = root / "sys/devices/system/cpu", _read_nodes(allowed, root)
    siblings = defaultdict(list)
    for cpu in sorted(allowed):
        listed = _read_list(folder / f"cpu{cpu}/topology/thread_siblings_list")
        siblings[min(listed, default=cpu)].append(cpu)
    # Intel's hybrid parts list their efficiency cores, and ARM's give each core a capacity.
    efficient = _read_list(root / "sys/devices/cpu_atom/cpus")
    efficient += _read_list(root / "sys/devices/cpu_lowpower/cpus")

    def slowness(core: Core) -> tuple[bool, int]:
        capacity = _read_list(folder / f"cpu{core.cpus[0]}/cpu_capacity")
        return core.cpus[0] in efficient, -max(capacity, default=0)

    return tuple(sorted((Core(tuple(cpus), nodes[cpus[0]]) for cpus in siblings.values()), key=slowness))


def parse_cpu_list(text: str) -> list[int]:
    """Reads the kernel's lists, such as `0-3,8`. Any other text is an empty list."""
    try:
        ranges = [list(map(int, part.split("-"))) for part in text.split(",")]
    except ValueError:
        return []
    return [number for ends in ranges for number in range(ends[0], ends[-1] + 1)]


def format_cpu_list(cpus: Iterable[int]) -> str:
    """Writes a list as `taskset -c` takes it, where `0-6:2` is every second CPU."""
    left, parts = sorted(cpus), []
    while left:
        stride = left[1] - left[0] if len(left) > 1 else 1
        count = next((n for n, cpu in enumerate(left) if cpu != left[0] + n * stride), len(left))
        if count < (2 if stride == 1 else 3):
            count = 1
            parts.append(str(left[0]))
        else:
            parts.append(f"{left[0]}-{left[count - 1]}" + (f":{stride}" if stride > 1 else ""))
        del left[:count]
    return ",".join(parts)


def _read_nodes(allowed: Collection[int], root: Path) -> dict[int, int]:
    """Each CPU's node. A node without memory that this process may use joins the nearest that has some."""
    folder = root / "sys/devices/system/node"
    online = _read_list(folder / "online")
    cpus = {node: _read_list(folder / f"node{node}/cpulist") for node in online}
    with_memory = set(_read_list(folder / "has_memory") or online) & set(_allowed_nodes(root) or online)
    if not with_memory or not set().union(*cpus.values()).issuperset(allowed):
        return dict.fromkeys(allowed, 0)
    homes = {cpu: node for node in with_memory for cpu in cpus.get(node, ())}
    for node in sorted(set(online) - with_memory):
        distances = dict(
            zip(online, map(int, read_or_empty(folder / f"node{node}/distance").split()), strict=False)
        )
        sizes = Counter(homes.values())
        *_, nearest = min((distances.get(other, 0), sizes[other], other) for other in with_memory)
        homes |= dict.fromkeys(cpus[node], nearest)
    return homes


def _allowed_nodes(root: Path) -> list[int]:
    """A cpuset limits memory nodes as well as CPUs."""
    _, _, rest = read_or_empty(root / "proc/self/status").partition("Mems_allowed_list:")
    return parse_cpu_list(rest.partition("\n")[0])


def _read_list(path: Path) -> list[int]:
    return parse_cpu_list(read_or_empty(path))


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
