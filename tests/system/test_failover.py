"""What the supervisor and the front end do when a failover cannot be quick."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import expertd_client
from tests.support.servers import Server, alive
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

# Every process imports this. Its expert kernel hangs while there is a file named after its pid.
HANGING = """
import datetime, os, pathlib, time
from expertd.links import gloo
from expertd_kernels.cpu import CpuKernels

def hanging(*arguments, experts=CpuKernels.experts):
    while pathlib.Path(__file__).with_name(str(os.getpid())).exists():
        time.sleep(0.05)
    return experts(*arguments)

CpuKernels.experts = hanging
gloo.QUICK_CALLS, gloo.EAGER_TIMEOUT = 8, datetime.timedelta(seconds=3)
"""


def test_with_nothing_left_a_request_waits_and_then_gets_503(tiny):
    with Server(tiny, "--workers=1", "--failover-wait=1") as server:
        cluster = server.ready().sdk.cluster()
        worker, router = psutil.Process(cluster.workers[0].pid), psutil.Process(cluster.routers[0].pid)
        for frozen, message in [(worker, "no heartbeat"), (router, "no router has answered for 1 s")]:
            frozen.suspend()
            wait_for(lambda: server.http.get("/health").status_code == 503)
            with pytest.raises(expertd_client.Unavailable, match=message):
                server.sdk.complete("a", max_tokens=1)
            wait_for(lambda: server.http.get("/health").status_code == 200)
            assert not alive([frozen])  # it has been replaced
        assert [one.id for one in server.sdk.cluster().workers] == ["worker-0"]

        children, stream = server.process.children(), server.sdk.complete_stream("a", ignore_eos=True, n=16)
        before = server.output
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(expertd_client.Unavailable, match="stopping"):
            list(stream)
        assert server.process.wait(20) == 0
        (ended,) = server.output.removeprefix(before).splitlines()
        assert "status=503" in ended and before.count("is ready at") == 1
        assert len(children) == 3 and not alive(children)


def test_three_router_crashes_fail_a_request_and_sigterm_lets_one_finish(tiny):
    with Server(tiny, "--workers=0") as server, ThreadPoolExecutor() as threads:
        answer = threads.submit(server.ready().sdk.complete, "a", ignore_eos=True, n=64)
        killed = []

        def busy_router():
            routers = server.http.get("/v1/cluster").json().get("routers", [])
            return next((r["pid"] for r in routers if r["running"] and r["pid"] not in killed), None)

        for _ in range(3):
            killed.append(wait_for(busy_router))
            psutil.Process(killed[-1]).kill()
        assert "lost 3 times" in str(answer.exception(30))

        stream = server.sdk.complete_stream("a", ignore_eos=True, max_tokens=1500)
        server.process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 1500
        assert server.process.wait(20) == 0


def test_a_gloo_worker_whose_call_hangs_stays_out_until_the_call_ends(tiny, tmp_path):
    def answer():
        return server.sdk.complete("a", max_tokens=60, temperature=0, ignore_eos=True).text

    def serving():
        return {worker.pid for worker in server.sdk.cluster().workers if worker.state == "ready"}

    (tmp_path / "sitecustomize.py").write_text(HANGING)
    with Server(tiny, "--workers=2", "--link=gloo", env={"PYTHONPATH": str(tmp_path)}) as server:
        server.ready()
        expected, (hung, sound) = answer(), serving()
        (tmp_path / str(hung)).touch()
        assert answer() == expected
        time.sleep(2)  # it would have joined again by now
        assert serving() == {sound} and answer() == expected
        (tmp_path / str(hung)).unlink()
        wait_for(lambda: serving() == {hung, sound})
        assert answer() == expected
