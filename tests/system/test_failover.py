"""Processes die under open requests."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import expertd_client
from tests.support import models
from tests.support.servers import Server, alive
from tests.support.waiting import wait_for

LONG = {"ignore_eos": True, "seed": 1, "n": 2, "logprobs": 1, "echo": True, "return_token_ids": True}


def bits(chunks):
    parts = [choice for chunk in chunks for choice in chunk.choices]
    return sorted(parts, key=lambda choice: choice.index), chunks[-1].usage.completion_tokens


def whole_pool(server):
    """The workers, once both are serving."""
    workers = server.http.get("/v1/cluster").json().get("workers", [])
    return [worker["experts"] for worker in workers if worker["state"] == "ready"] == [8, 8] and workers


@pytest.mark.parametrize("link", ["shm", "gloo"])
def test_kills_and_freezes_fail_no_request_and_change_no_bit(tiny, link):
    def ask(n):
        return bits(list(server.sdk.complete_stream(models.random_tokens(n, 30), max_tokens=60, **LONG)))

    def keep_asking(n):
        while not over.is_set():
            assert ask(n) == expected[n]
            time.sleep(0.02)

    rng, over = random.Random(link), threading.Event()
    with Server(tiny, f"--link={link}", "--threads=1") as server, ThreadPoolExecutor() as threads:
        server.ready()
        expected = list(map(ask, range(3)))
        clients = [threads.submit(keep_asking, n) for n in range(3)]
        try:
            for fault in rng.sample(["kill", "freeze", "router"], 3) + ["kill both"] * (link == "shm"):
                workers = [psutil.Process(w["pid"]) for w in wait_for(lambda: whole_pool(server))]
                victim = psutil.Process(server.router().pid) if fault == "router" else rng.choice(workers)
                wait_for(lambda: server.router().running)
                for process in workers if fault == "kill both" else [victim]:
                    process.send_signal(signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
                wait_for(lambda: not whole_pool(server))
                assert ask(0) == expected[0]  # one that arrives meanwhile
                if fault == "freeze":
                    victim.resume()
            wait_for(lambda: whole_pool(server))
        finally:
            over.set()
        for client in clients:
            client.result()
        assert server.router().kv_blocks_used == 0


def test_with_nothing_left_a_request_waits_and_then_gets_503(tiny):
    with Server(tiny, "--workers=1", "--failover-wait=1") as server:
        cluster = server.ready().sdk.cluster()
        worker, router = psutil.Process(cluster.workers[0].pid), psutil.Process(cluster.routers[0].pid)
        for blow, message in [
            (worker.suspend, "no heartbeat"),
            (router.kill, "no router has answered for 1 s"),
        ]:
            blow()
            wait_for(lambda: server.http.get("/health").status_code == 503)
            with pytest.raises(expertd_client.Unavailable, match=message):
                server.sdk.complete("a", max_tokens=1)
        worker.resume()
        wait_for(lambda: server.http.get("/health").status_code == 200)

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
