"""Real processes on a GPU's code paths: the kernels are interpreted, and `standins` has graphs and NCCL."""

import os
from pathlib import Path

import psutil
import pytest

from tests.support import models
from tests.support.servers import Server, alive
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
STAND_INS = os.pathsep.join(map(str, [ROOT / "tests/support/standins", ROOT]))
# Once there is a file named after its pid, a process fails as after an illegal address: in every later call.
FAULTY = """
import os, pathlib
from expertd_kernels.cpu import CpuKernels

def faulty(call):
    def checked(*arguments):
        if pathlib.Path(__file__).with_name(str(os.getpid())).exists():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return call(*arguments)
    return checked

for name in ("experts", "attend", "zeros"):
    setattr(CpuKernels, name, faulty(getattr(CpuKernels, name)))
del CpuKernels.repack  # so that, as on a GPU, no native loop takes calls past these methods
"""
OPTIONS = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


def test_a_worker_is_killed_between_replayed_steps(tiny):
    prompt, arguments = models.random_tokens(0, 3), ["--kernels=triton", "--link=nccl", "--max-model-len=64"]
    with Server(tiny, *arguments, "--rebalance=0", env={"PYTHONPATH": STAND_INS}) as server:
        doomed, tokens = server.ready().sdk.cluster().workers[0], []
        for chunk in server.sdk.complete_stream(prompt, max_tokens=8, **OPTIONS):
            if not tokens:
                psutil.Process(doomed.pid).kill()
            tokens += [token for choice in chunk.choices for token in choice.token_ids or ()]
        assert doomed.link == "nccl" and server.router().worker_failovers == 1
        assert "eager" not in server.output and "Traceback" not in server.output
    expected = models.oracle_logits(models.build("granitemoe"), prompt + tokens)
    assert len(tokens) == 8 and tokens == expected[2:-1].argmax(1).tolist()


def test_a_process_whose_device_has_failed_is_replaced_and_no_request_fails(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTY)
    with Server(tiny, env={"PYTHONPATH": str(tmp_path)}) as server:
        expected = server.ready().sdk.complete("a", max_tokens=8, **OPTIONS).choices[0].token_ids
        cluster = server.sdk.cluster()
        for process in map(psutil.Process, (cluster.workers[0].pid, cluster.routers[0].pid)):
            (tmp_path / str(process.pid)).touch()
            assert server.sdk.complete("a", max_tokens=8, **OPTIONS).choices[0].token_ids == expected
            wait_for(lambda: not alive([process]))  # noqa: B023
        assert server.output.count("cpu has failed: CUDA error") >= 2
