import contextlib
import errno
import re
import shutil
import socket
from pathlib import Path

import grpc
import httpx
import psutil
import pytest

from tests.support.freezing import frozen
from tests.support.networks import Network, require_namespaces
from tests.support.servers import Command, Server, alive, free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def child(server, kind):
    return next((process for process in server.process.children() if kind in process.cmdline()), None)


def test_sigkill_leaves_nothing_behind_and_a_restart_works(tiny):
    port, shared = free_port(), set(Path("/dev/shm").iterdir())
    for victim, serving in [("router", False), ("serve", False), ("serve", True)]:
        with Server(tiny, "--workers=1", port=port) as server:
            wait_for(lambda: child(server, "worker"))
            if serving:
                assert server.ready().sdk.complete("a", max_tokens=1).usage.completion_tokens == 1
            processes = [server.process, *server.process.children()]
            (child(server, victim) or server.process).kill()
            wait_for(lambda: not alive(processes), 5)  # noqa: B023
            if victim == "router":
                assert "the router" in server.failure()
    assert set(Path("/dev/shm").iterdir()) <= shared


def test_a_taken_port_fails_at_once(tiny):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        for arguments in [("serve", f"--port={port}"), ("router", f"--listen=127.0.0.1:{port}")]:
            with Command(*arguments, tiny) as command:
                assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in command.failure()


def test_a_broken_checkpoint_stops_the_launch_with_its_cause(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "broken")
    (folder / "model.safetensors").write_bytes((tiny / "model.safetensors").read_bytes()[:-1])
    with Server(folder) as server:
        assert "model.safetensors is truncated" in server.failure()


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        ([], {"EXPERTD_PORT": "tcp://10.0.0.1:8000"}, "enableServiceLinks"),
        (["--kv-memory=lots"], {}, "20GB"),
        (["--listen=7000"], {}, "HOST:PORT"),
        (["--cluster-token=é"], {}, "ASCII"),
        (["--replicas=nan"], {}, "such as 0.25"),
        (["--host="], {}, "give 0.0.0.0"),
        (["--workers=-1"], {}, "--workers"),
        (["--port=0"], {}, "/no/model does not exist"),
    ],
)
def test_a_bad_option_is_explained(arguments, environment, message):
    with Command("serve", "/no/model", *arguments, env=environment | {"COLUMNS": "300"}) as command:
        assert message in command.failure()


@pytest.mark.parametrize("others", [[], ["config.json", "model.safetensors"]], ids=["alone", "beside a base"])
def test_an_adapter_is_named_with_its_remedy(tmp_path, others):
    for name in ["adapter_config.json", "adapter_model.safetensors", *others]:
        (tmp_path / name).write_text("{}")
    with Command("serve", tmp_path, "--port=0") as command:
        assert "holds a LoRA adapter; merge it" in command.failure()


def test_off_loopback_a_router_needs_a_token_and_serve_makes_one(tiny, tmp_path):
    require_namespaces()
    with Network(tmp_path) as network:
        here, there = network.add("here"), network.add("there")
        here.run("ip route add default via 10.9.0.1")
        with Command("router", tiny, "--listen=0.0.0.0:7000", prefix=here.prefix) as router:
            assert "needs a cluster token" in router.failure()
        with Server(tiny, "--workers=0", "--listen=0.0.0.0:7000", prefix=here.prefix) as server:
            invitation = wait_for(
                lambda: re.search(r"Add a worker with: (\w+)=(\w+) expertd (.*)", server.output)
            )
            variable, token, arguments = invitation.groups()
            assert arguments == f"worker --join {here.address}:7000"
            with Command(*arguments.split(), prefix=there.prefix) as worker:
                assert "it needs the cluster token" in worker.failure()
            with Command(*arguments.split(), env={variable: token}, prefix=there.prefix) as worker:
                wait_for(lambda: "over gloo" in worker.output)
            assert not any(token in " ".join(process.cmdline()) for process in server.process.children())


def test_a_front_end_is_replaced_behind_an_open_port_which_sigterm_closes(tiny):
    def is_refused():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == errno.ECONNREFUSED

    port, grpc_port = free_port(), free_port()
    with Server(tiny, "--workers=0", f"--grpc-port={grpc_port}", port=port) as server:
        router, front = server.ready().router().pid, server.front
        front.kill()
        wait_for(lambda: not alive([front]))
        assert httpx.get(f"{server.url}/health/live", timeout=120, trust_env=False).status_code == 200
        wait_for(lambda: server.http.get("/health").status_code == 200)
        assert server.router().pid == router
        with grpc.insecure_channel(f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
            assert channel.unary_unary("/inference.GRPCInferenceService/ServerLive")(b"", timeout=60)

        stream = server.sdk.complete_stream("a", ignore_eos=True, max_tokens=200)
        next(stream)
        psutil.Process(router).suspend()  # so that the drain lasts
        server.process.terminate()
        wait_for(is_refused)
        assert server.process.poll() is None
        psutil.Process(router).resume()
        assert list(stream)[-1].usage.completion_tokens == 200
        assert server.process.wait(20) == 0


def test_a_router_that_freezes_before_its_first_health_check_is_replaced(tiny):
    with Server(tiny, "--workers=0") as server, contextlib.ExitStack() as stack:
        before = set(server.ready().process.children())
        child(server, "router").kill()
        (second,) = wait_for(lambda: set(server.process.children()) - before)
        wait_for(lambda: "router" in second.cmdline())
        server.process.suspend()
        stack.callback(server.process.resume)
        assert server.sdk.complete("a", max_tokens=1).usage.completion_tokens == 1
        for thread in second.threads():  # as when one freezes with the interpreter's lock
            with contextlib.suppress(ProcessLookupError):
                stack.enter_context(frozen(thread.id))
        server.process.resume()
        assert server.sdk.complete("a", max_tokens=1).usage.completion_tokens == 1
        assert f"the router (pid {second.pid}) has stopped answering" in server.output
