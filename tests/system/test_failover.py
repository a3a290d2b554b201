"""What the supervisor and the front end do when a failover cannot be quick."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import expertd_client
from tests.support.servers import Server, alive
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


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
        assert server.output == before and before.count("is ready at") == 1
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
