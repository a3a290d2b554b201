"""What a container does to a process."""

import os
import shutil
import socket
import subprocess

import pytest

from expertd.hardware import host
from expertd.runtime.addresses import Address, own_host_towards
from expertd.runtime.sizes import parse_size
from tests.support.servers import Server

GIB = 1 << 30
MEMINFO = {"proc/meminfo": "MemTotal: 16777216 kB\nMemAvailable: 8388608 kB\n"}
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "max\n",
    "sys/fs/cgroup/pod/app/memory.max": f"{3 * GIB}\n",
    "sys/fs/cgroup/pod/app/memory.stat": f"anon {GIB}\nfile {2 * GIB}\n",
}
VERSION_1 = {  # a container sees its own group at the mount's root
    "proc/self/cgroup": "4:cpu,cpuacct:/docker/a\n3:memory:/docker/a\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{3 * GIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"total_rss {GIB}\ntotal_cache {2 * GIB}\n",
}
NO_LIMIT = VERSION_1 | {
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{2**63 - 4096}\n",
}


@pytest.mark.parametrize(
    ("files", "cores", "free"), [(VERSION_2, 3, 2), (VERSION_1, 3, 2), (NO_LIMIT, 64, 8), ({}, 64, 8)]
)
def test_cores_and_memory_follow_the_cgroup(tmp_path, monkeypatch, files, cores, free):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    for name, content in (MEMINFO | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (host.usable_cores(tmp_path), host.free_memory(tmp_path)) == (cores, free * GIB)


def test_a_process_finds_its_address_by_route_and_not_by_its_host_name(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: pytest.fail("the host name was used"))
    assert own_host_towards(Address("localhost", 9)) == "127.0.0.1"


@pytest.mark.slow
def test_shm_works_with_a_tiny_dev_shm(tiny):
    prefix = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=16k tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("no right to make a mount namespace")
    with Server(tiny, "--workers=1", "--link=shm", prefix=prefix) as server:
        assert server.ready().sdk.complete([5] * 2000, max_tokens=1).usage.completion_tokens == 1


def test_sizes():
    sizes = ["300MiB", "20GB", "1.5 gib", "2G", "512Mi", "17"]
    assert list(map(parse_size, sizes)) == [300 << 20, 20 * 10**9, 3 << 29, 2 << 30, 512 << 20, 17]
