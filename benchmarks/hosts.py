"""Hosts for a benchmark: network namespaces, shaped links, and a cap on memory. They need root."""

import contextlib
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.networks import Host, Network

GIGABIT = "1gbit"


@contextlib.contextmanager
def network() -> Iterator[Network]:
    """This thread moves to its bridge, and every process gets a cluster token."""
    os.environ["EXPERTD_CLUSTER_TOKEN"] = secrets.token_hex(8)
    with tempfile.TemporaryDirectory() as folder, Network(Path(folder)) as hosts:
        hosts.switch.enter()
        yield hosts


def shape(hosts: Network, host: Host, rate: str | None) -> None:
    """Limits both directions of that host's link, or lifts the limit."""
    for end, device in [(host, "eth0"), (hosts.switch, host.port)]:
        end.run(
            f"tc qdisc replace dev {device} root "
            + (f"tbf rate {rate} burst 16kb latency 100ms" if rate else "pfifo")
        )


def bytes_moved(host: Host) -> int:
    """Over its link, both ways, with every header."""
    (line,) = (line for line in Path(f"/proc/{host.pid}/net/dev").read_text().splitlines() if "eth0:" in line)
    counters = line.partition(":")[2].split()
    return int(counters[0]) + int(counters[8])


@contextlib.contextmanager
def memory_cap(size: int) -> Iterator[Sequence[str]]:
    """Gives a prefix for commands. The cap covers the page cache that they fill."""
    root, name = Path("/sys/fs/cgroup"), f"expertd-{secrets.token_hex(4)}"
    is_version_1 = (root / "memory").is_dir()
    group = root / "memory" / name if is_version_1 else root / name
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if is_version_1 else "memory.max")).write_text(str(size))
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        group.rmdir()


def evict(files: Sequence[Path]) -> None:
    for path in files:
        with path.open() as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
