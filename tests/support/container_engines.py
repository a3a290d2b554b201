"""A container engine for compose: the host's Docker, or else a podman of the test's own."""

import ast
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.deploy import DEPLOY
from tests.support.networks import Host
from tests.support.waiting import wait_for

STORAGE = DEPLOY.parent / ".tools/containers"
# podman's defaults are past the hard limits of a host that is itself a container.
_ULIMITS = ["nofile=8192:8192", "nproc=8192:8192"]
_BASE = "localhost/debian-python"
_BASE_PACKAGES = "python3-venv,libpython3-dev,python-is-python3,ca-certificates"


def output(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert result.returncode == 0, (command, result.stdout.decode()[-4000:], result.stderr.decode()[-4000:])
    return result.stdout.decode().strip()


def chosen_engine():
    """CONTAINER_ENGINE names one. Otherwise it is Docker, if its client's context leads anywhere."""
    name = os.environ.get("CONTAINER_ENGINE") or ("docker" if _has_docker() else "podman")
    return {"docker": Docker, "podman": Podman}[name]()


def _has_docker():
    if not shutil.which("docker"):
        return False
    endpoint = output("docker", "context", "inspect", "--format={{.Endpoints.docker.Host}}")
    return endpoint.startswith("unix://") and Path(endpoint.removeprefix("unix://")).is_socket()


class Docker(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.environment = {name: value for name, value in os.environ.items() if "EXPERTD_" not in name}
        self.command, self.compose = ["docker"], ["docker", "compose"]

    def run(self, *arguments, **options):
        return output(*self.command, *arguments, env=self.environment, **options)

    def attempt(self, *arguments):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run([*self.command, *arguments], env=self.environment, **streams)

    def failure(self, *arguments):
        """The output of a command that must fail."""
        result = self.attempt(*arguments)
        assert result.returncode != 0, result.stdout
        return result.stdout

    def build(self, target, tag):
        self.run("build", *_build_arguments(target, tag))

    def check_health(self, container):
        """Docker does so by itself."""

    def inside(self, function):
        """Calls it where the published ports are."""
        return function()


class Podman(Docker):
    """It pulls nothing. Its images lie in STORAGE, and its bridges in a namespace of its own."""

    def __enter__(self):
        super().__enter__()
        tools = "podman", "runc", "catatonit", "debootstrap", "iptables", "ip", "docker-compose"
        missing = [tool for tool in tools if not shutil.which(tool)]
        assert not missing and os.geteuid() == 0, f"without Docker this needs root and {missing or tools}"
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._configure()
        if not self.run("images", "--quiet", _BASE):
            self._make_base()
        self._host = Host(self)
        self.command, self.compose = [*self._host.prefix, "podman"], [*self._host.prefix, "docker-compose"]
        socket = self._scratch / "podman.sock"
        self.environment["DOCKER_HOST"] = address = f"unix://{socket}"
        serve = [*self.command, "system", "service", "--time=0", address]
        self.callback(self.enter_context(subprocess.Popen(serve, env=self.environment)).terminate)
        wait_for(socket.exists)
        return self

    def _configure(self):
        (STORAGE / "tmp").mkdir(parents=True, exist_ok=True)
        (STORAGE / "containers.conf").write_text(f"""
            [containers]
            default_ulimits = {_ULIMITS}
            [engine]
            runtime = "runc"  # crun refuses a hybrid cgroup layout
            cgroup_manager = "cgroupfs"
            events_logger = "file"
            tmp_dir = "{STORAGE}/tmp"
            [network]
            network_backend = "netavark"
            network_config_dir = "{STORAGE}/networks"
        """)
        (STORAGE / "storage.conf").write_text(f"""
            [storage]
            driver = "overlay"
            graphroot = "{STORAGE}/root"
            runroot = "{STORAGE}/run"
        """)
        self.command = ["podman"]
        self.environment |= {
            "CONTAINERS_CONF": f"{STORAGE}/containers.conf",
            "CONTAINERS_STORAGE_CONF": f"{STORAGE}/storage.conf",
            "TMPDIR": f"{STORAGE}/tmp",  # where a build keeps its cache mounts
        }

    def _make_base(self):
        root, archive = self._scratch / "base", self._scratch / "base.tar"
        output("debootstrap", "--variant=minbase", f"--include={_BASE_PACKAGES}", "bookworm", root)
        output("tar", "--create", "--exclude=*.deb", "--file", archive, "--directory", root, ".")
        self.run("import", "--change=ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin", archive, _BASE)

    def build(self, target, tag):
        options = "--layers", "--network=host", "--pull=never", f"--build-arg=BASE={_BASE}"
        limits = (f"--ulimit={limit}" for limit in _ULIMITS)
        arguments = *options, *limits, *self._host_pip(target), *_build_arguments(target, tag)
        output("podman", "build", *arguments, env=self.environment)

    def _host_pip(self, target):
        """Arguments that lend a build this host's indexes and certificates, which stay out of the image."""
        lines = output(sys.executable, "-m", "pip", "config", "list").splitlines()
        pairs = (line.split("=", 1) for line in lines if line.startswith(("global.", ":env:.")))
        settings = {key.rpartition(".")[2]: ast.literal_eval(value) for key, value in sorted(pairs)[::-1]}
        # A CPU build of torch among the host's own wheels would win over CUDA's.
        keys = ["cert", "index-url", "extra-index-url", *(["find-links"] if target == "cpu" else [])]
        mounts = {}

        def lent(place):
            path = Path(place.removeprefix("file://"))
            if not path.is_absolute():
                return place
            folder = path.parent if place.startswith("file://") else path  # an index's links may lead up
            mounted = mounts.setdefault(folder, f"/run/pip/{len(mounts)}")
            return place.replace(str(folder), mounted)

        lent_settings = {key: " ".join(map(lent, settings[key].split())) for key in keys if key in settings}
        file = self._scratch / "pip.conf"
        file.write_text("[global]\n" + "".join(f"{key} = {value}\n" for key, value in lent_settings.items()))
        arguments = [
            f"--volume={source}:{at}:ro" for source, at in (mounts | {file: "/etc/pip.conf"}).items()
        ]
        if "find-links" in lent_settings or "index-url" in lent_settings:  # the host does not go to PyTorch's
            arguments.append(
                f"--build-arg=TORCH_INDEX={lent_settings.get('index-url', 'https://pypi.org/simple')}"
            )
        return arguments

    def check_health(self, container):
        """Without systemd, podman runs no health check by itself."""
        self.attempt("healthcheck", "run", container)

    def inside(self, function):
        with ThreadPoolExecutor(1, initializer=self._host.enter) as thread:
            return thread.submit(function).result()


def _build_arguments(target, tag):
    return f"--file={DEPLOY}/Dockerfile", f"--target={target}", f"--tag={tag}", DEPLOY.parent
