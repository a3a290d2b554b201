import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import expertd_client
from tests.support.servers import Command, Server, alive, free_port
from tests.support.waiting import wait_for

ENDLESS = {"ignore_eos": True, "temperature": 0, "n": 16}


def child(server, kind):
    return next((process for process in server.process.children() if kind in process.cmdline()), None)


@pytest.mark.parametrize("link", ["shm", "gloo"])
def test_a_dead_or_frozen_worker_fails_open_requests_and_the_pool_recovers(tiny, link):
    with Server(tiny, f"--link={link}") as server, ThreadPoolExecutor() as threads:
        sdk = server.ready().sdk
        expected = sdk.complete("hello", seed=1, max_tokens=9, logprobs=0).choices
        for blow in (signal.SIGKILL, signal.SIGSTOP):
            stream = sdk.complete_stream("a", **ENDLESS)
            open_requests = [threads.submit(list, stream), threads.submit(sdk.complete, "b", **ENDLESS)]
            wait_for(lambda: server.router().running == 32)
            victim = psutil.Process(sdk.cluster().workers[0].pid)
            victim.send_signal(blow)
            for request in open_requests:
                assert isinstance(request.exception(timeout=5), expertd_client.Unavailable)
            if blow is signal.SIGSTOP:
                assert "no heartbeat" in server.http.get("/health").json()["error"]["message"]
                assert (
                    server.http.post("/v1/completions", json={"prompt": "a", "stream": True}).status_code
                    == 503
                )
                victim.resume()
            wait_for(lambda: server.http.get("/health").status_code == 200)
            assert sdk.complete("hello", seed=1, max_tokens=9, logprobs=0).choices == expected
            assert server.router().kv_blocks_used == 0

        children, stream = server.process.children(), sdk.complete_stream("a", **ENDLESS)
        before = server.output
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(expertd_client.Unavailable):
            list(stream)
        assert server.process.wait(20) == 0
        assert server.output == before and before.count("is ready at") == 1
        assert len(children) == 4 and not alive(children)


def test_sigkill_leaves_nothing_behind_and_a_restart_works(tiny):
    port, shared = free_port(), set(Path("/dev/shm").iterdir())
    for victim, serving in [("router", False), ("serve", False), ("router", True), ("serve", True)]:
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
        (["--workers=-1"], {}, "--workers"),
        (["--port=0"], {}, "/no/model does not exist"),
    ],
)
def test_a_bad_option_is_explained(arguments, environment, message):
    with Command("serve", "/no/model", *arguments, env=environment | {"COLUMNS": "300"}) as command:
        assert message in command.failure()
