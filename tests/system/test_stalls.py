"""Threads that freeze or spin while their process goes on answering, and threads that are only slow."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.freezing import busiest_thread, frozen
from tests.support.servers import Server, alive
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# Every process imports this. A file named after its pid says what befalls its next call of a kernel.
AILING = """
import ctypes, os, pathlib, runpy, sys, threading

def spin(seconds=None):
    libc, lock = ctypes.CDLL(None), ctypes.byref(ctypes.c_int())
    libc.pthread_spin_init(lock, 0), libc.pthread_spin_lock(lock)
    if seconds:
        threading.Timer(seconds, libc.pthread_spin_unlock, [lock]).start()
    libc.pthread_spin_lock(lock)

AILMENTS = {"deadlock": threading.Event().wait, "spin": spin, "slow": lambda: spin(2.5)}

def ailing(kernel, order=pathlib.Path(__file__).with_name(str(os.getpid()))):
    def call(*arguments):
        if order.exists():
            ailment = AILMENTS[order.read_text()]
            order.unlink()
            ailment()
        return kernel(*arguments)
    return call

computes = {"router", "worker"} & set(sys.orig_argv)
if computes and "--kernels=triton" in sys.orig_argv:
    runpy.run_module("tests.support.standins.sitecustomize")
    from expertd_kernels.triton import TritonKernels
    TritonKernels.download = ailing(TritonKernels.download)
elif computes:
    from expertd_kernels.cpu import CpuKernels
    CpuKernels.experts = ailing(CpuKernels.experts)
    del CpuKernels.repack  # so that no native loop takes calls past that method
"""
CUT, EXIT = "a call to it made no progress for 1 s", "has made no progress for 1 s (--stall-timeout)"


class Patient(Server):
    def __init__(self, model, folder, *arguments, tokens=20):
        (folder / "sitecustomize.py").write_text(AILING)
        path = os.pathsep.join(map(str, [folder, ROOT]))
        options = "--stall-timeout=1", "--threads=1", "--rebalance=0", "--max-model-len=64"
        super().__init__(model, *options, *arguments, env={"PYTHONPATH": path})
        self._folder, self._tokens = folder, tokens

    def answer(self):
        options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return self.sdk.complete([5, 6, 7], max_tokens=self._tokens, **options).choices[0].token_ids

    def workers(self, count=2):
        """Once that many are serving."""

        def serving():
            workers = self.http.get("/v1/cluster").json().get("workers", [])
            ready = [one["pid"] for one in workers if one["state"] == "ready" and one["experts"]]
            return len(ready) == count and list(map(psutil.Process, ready))

        return wait_for(serving, 200)

    def afflict(self, process, ailment):
        (order := self._folder / "order").write_text(ailment)
        order.rename(self._folder / str(process.pid))


def test_a_slow_worker_is_kept_and_a_stalled_one_is_failed_over(tiny, tmp_path):
    with Patient(tiny, tmp_path, "--workers=2") as server:
        expected, (first, second) = server.ready().answer(), server.workers()
        router = psutil.Process(server.router().pid)
        server.afflict(first, "slow")
        assert server.answer() == expected and server.router().worker_failovers == 0

        # It is frozen while it waits for a call, so it holds nothing, and serves again on a new link.
        with frozen(busiest_thread(first.pid, server.answer)):
            assert server.answer() == expected and CUT in server.output

        server.afflict(second, "deadlock")
        assert server.answer() == expected
        wait_for(lambda: not alive([second]))
        assert f"the worker's computing {EXIT}" in server.output and "in compute" in server.output
        assert alive([router])


def test_a_slow_router_is_kept_and_a_stalled_one_is_replaced(tiny, tmp_path):
    """Its worker is in its own process."""
    with Patient(tiny, tmp_path, "--workers=0") as server, ThreadPoolExecutor() as threads:
        expected, (router,) = server.ready().answer(), server.workers(1)
        server.afflict(router, "slow")
        assert server.answer() == expected and alive([router])

        server.afflict(router, "deadlock")
        assert server.answer() == expected and not alive([router])

        (router,) = server.workers(1)
        with frozen(router.pid):
            answer = threads.submit(server.answer)
            wait_for(lambda: server.http.get("/health").status_code == 503)
            assert answer.result() == expected and not alive([router])
        assert f"the router's step {EXIT}" in server.output


def test_a_worker_that_spins_on_its_gpu_is_replaced_and_those_that_wait_for_it_are_not(tiny, tmp_path):
    with Patient(tiny, tmp_path, "--kernels=triton", "--link=nccl", "--cuda-graphs=off", tokens=3) as server:
        expected, (hung, sound) = server.ready().answer(), server.workers()
        router = psutil.Process(server.router().pid)
        server.afflict(hung, "spin")
        assert server.answer() == expected
        wait_for(lambda: not alive([hung]))
        assert CUT in server.output and f"the worker's computing {EXIT}" in server.output
        assert alive([router, sound]) == [router, sound]
