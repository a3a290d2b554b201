"""Hosts in network namespaces of the test's own, joined by a bridge that leads nowhere else."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.waiting import wait_for

_CLONE_NEWNET = 0x40000000


def require_namespaces():
    if missing := [tool for tool in ("ip", "tc", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"it needs {', '.join(missing)} (iproute2 and util-linux)")
    trial = subprocess.run(
        ["unshare", "-nmu", "ip", "link", "add", "br0", "type", "bridge"], capture_output=True
    )
    if trial.returncode:
        pytest.skip(f"it needs the rights for namespaces: {trial.stderr.decode().strip()}")


class Host:
    """Its namespaces last as long as the process that holds them."""

    def __init__(self, stack):
        self._holder = stack.enter_context(
            subprocess.Popen(["unshare", "-nmu", "cat"], stdin=subprocess.PIPE)
        )
        self.pid = self._holder.pid
        wait_for(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "cat\n")
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]
        self.run("ip link set lo up")

    def run(self, command):
        subprocess.run([*self.prefix, *command.split()], check=True)

    def enter(self):
        """Moves the calling thread to this host's network."""
        with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Network(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._hosts_file, self._resolver = folder / "hosts", folder / "resolv.conf"
        self._resolver.write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
        self._names, self._count = {"localhost": "127.0.0.1"}, 1
        self._hosts_file.touch()
        self.switch = Host(self)
        for command in [
            "link add br0 type bridge",
            "addr add 10.9.0.1/24 dev br0",
            "link set br0 up",
        ]:
            self.switch.run(f"ip {command}")

    def add(self, name):
        """A host with a new address, which the name resolves to from now on."""
        self._count += 1
        host = Host(self)
        host.address, host.port = f"10.9.0.{self._count}", f"port{self._count}"
        self.switch.run(f"ip link add name {host.port} type veth peer name eth0 netns {host.pid}")
        self.switch.run(f"ip link set {host.port} master br0 up")
        host.run(f"ip addr add {host.address}/24 dev eth0")
        host.run("ip link set eth0 up")
        host.run(f"hostname {name}")
        host.run(f"mount --bind {self._hosts_file} /etc/hosts")
        host.run(f"mount --bind {self._resolver} /etc/resolv.conf")
        self._names[name] = host.address
        self._hosts_file.write_text("".join(f"{address} {name}\n" for name, address in self._names.items()))
        return host

    def inside(self, function):
        """Calls it on the bridge. The threads that it starts are there too."""
        with ThreadPoolExecutor(1, initializer=self.switch.enter) as thread:
            return thread.submit(function).result()
