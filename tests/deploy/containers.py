"""The images and the compose file on a real engine. Only `make test-containers` runs this file."""

import contextlib
import json
import re
import tarfile

import httpx
import pytest

from expertd_client import Client, ExpertdError
from tests.support.chaos import traffic
from tests.support.container_engines import chosen_engine, output
from tests.support.deploy import DEPLOY
from tests.support.servers import free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(3600)
PROJECT = "expertd-test"
SERVICES = "api", "router", "worker"
START_SECONDS = 400


@pytest.fixture(scope="module")
def engine():
    with chosen_engine() as engine:
        yield engine


@pytest.fixture(scope="module")
def cpu_image(engine):
    engine.build("cpu", image := f"{PROJECT}:cpu")
    return image


def copy_model(engine, image, folder, volume, scratch):
    with tarfile.open(scratch / "model.tar", "w") as archive:
        archive.add(folder, "tiny")
    unpack = (
        "--rm",
        "--interactive",
        "--network=none",
        f"--volume={volume}:/models",
        "--entrypoint=tar",
        image,
    )
    engine.run("run", *unpack, "-xC/models", input=(scratch / "model.tar").read_bytes())


class Stack:
    """The compose file as it is. The variables only name the model and a free port."""

    def __init__(self, engine):
        self._engine, self.address = engine, f"127.0.0.1:{free_port()}"
        self._environment = engine.environment | {"MODEL": "/models/tiny", "HTTP_ADDRESS": self.address}

    def compose(self, *arguments):
        options = f"--file={DEPLOY}/compose.yaml", f"--project-name={PROJECT}"
        return output(*self._engine.compose, *options, *arguments, env=self._environment)

    def containers(self):
        return json.loads(self._engine.run("inspect", *self.compose("ps", "--all", "--quiet").split()))

    def is_healthy(self):
        for container in self.containers():
            self._engine.check_health(container["Id"])
        return {container["State"]["Health"]["Status"] for container in self.containers()} == {"healthy"}

    def crash(self, container, pid):
        """The engine's own `kill` would count as a user's stop, after which nothing restarts."""
        self._engine.attempt("exec", container, "sh", "-c", f"kill -KILL {pid}")  # it dies with the container


@pytest.fixture
def stack(engine, cpu_image, tiny, tmp_path):
    stack = Stack(engine)
    for service in SERVICES:
        engine.run("tag", cpu_image, f"{PROJECT}-{service}")
    try:
        stack.compose("create", "--no-build")
        copy_model(engine, cpu_image, tiny, f"{PROJECT}_models", tmp_path)
        yield stack
        print(stack.compose("logs"))
    finally:
        stack.compose("down", "--volumes")


def test_compose_chats_scales_up_and_loses_no_request_to_a_kill(engine, stack):
    def cluster():
        with contextlib.suppress(ExpertdError):
            return sdk.cluster()

    def shares():
        workers = found.workers if (found := cluster()) else []
        return sorted(worker.experts for worker in workers if worker.state == "ready")

    def is_whole(workers):
        """Shares follow measured speeds, so on a busy host they may be far from even."""
        return len(held := shares()) == workers and sum(held) == 16

    def settle(answered):
        wait_for(lambda: is_whole(3), START_SECONDS)
        answered.catch_up()

    def restarts():
        return {
            one["Config"]["Hostname"]: one["RestartCount"]
            for one in stack.containers()
            if one["RestartCount"]
        }

    def crash(process):
        wait_for(lambda: sdk.cluster().routers[0].running)
        stack.crash(process.host, process.pid)
        wait_for(lambda: process.host in restarts())

    def scenario():
        wait_for(lambda: is_whole(2), START_SECONDS)
        assert sdk.chat("hello", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
        wait_for(stack.is_healthy)
        with traffic(sdk) as answered:
            stack.compose("up", "--detach", "--no-build", "--no-recreate", "--scale=worker=3")
            settle(answered)
            wait_for(lambda: all(one.rows for one in sdk.cluster().workers), START_SECONDS)
            crash(worker := max(sdk.cluster().workers, key=lambda one: one.experts))
            wait_for(lambda: sdk.cluster().routers[0].worker_failovers)
            wait_for(lambda: worker.id not in [one.id for one in sdk.cluster().workers])
            settle(answered)
            crash(router := sdk.cluster().routers[0])
            settle(answered)
        assert restarts() == {worker.host: 1, router.host: 1}
        print(f"{len(answered)} streams were answered, and none failed or changed")

    stack.compose("up", "--detach", "--no-build")
    with Client(f"http://{stack.address}", retries=0, transport=httpx.HTTPTransport()) as sdk:
        engine.inside(scenario)

    token = stack.compose("exec", "-T", "api", "cat", "/secrets/cluster-token")
    assert re.fullmatch("[0-9a-f]{32}", token)
    assert token not in stack.compose("logs") + json.dumps(stack.containers())
    stranger = "--rm", f"--network={PROJECT}_default", f"{PROJECT}-worker", "worker", "--join=router:7000"
    assert "the cluster token is wrong" in engine.failure("run", *stranger, "--cluster-token=guess")
    stack.compose("stop")
    assert {one["State"]["ExitCode"] for one in stack.containers()} == {0}


def test_the_image_runs_as_a_user_and_keeps_nothing_of_its_build(engine, cpu_image):
    script = "id -u; pip config list; command -v g++; ls -d /source /ccache /run/pip/*/* 2>/dev/null; true"
    assert engine.run("run", "--rm", "--network=none", "--entrypoint=sh", cpu_image, "-c", script) == "10001"


def test_the_gpu_image_says_why_it_found_no_card(engine, tiny, tmp_path):
    engine.build("gpu", image := f"{PROJECT}:gpu")
    volume = name = f"{PROJECT}-gpu"
    options = "--network=none", f"--volume={volume}:/models"
    try:
        code = "import torch, triton; print(torch.version.cuda)"
        assert engine.run("run", "--rm", *options, "--entrypoint=python", image, "-c", code).startswith("13.")
        copy_model(engine, image, tiny, volume, tmp_path)
        refusal = engine.failure("run", "--rm", *options, image, "serve", "tiny", "--devices=0")
        print(refusal)
        assert (
            "no GPU is used, since NVIDIA's driver cannot be loaded" in refusal and "Traceback" not in refusal
        )

        engine.run("run", "--detach", f"--name={name}", *options, image, "serve", "tiny", "--workers=1")
        wait_for(lambda: "expertd is ready" in engine.attempt("logs", name).stdout, START_SECONDS)
        print(logs := engine.attempt("logs", name).stdout)
        assert "no GPU is used, since NVIDIA's driver cannot be loaded" in logs and "1 cpu worker" in logs
        assert engine.run("exec", name, "expertd", "bench", "--max-tokens=3")
    finally:
        for removal in (("rm", "--force", name), ("volume", "rm", volume), ("rmi", image)):
            engine.attempt(*removal)
