from pathlib import Path

import numpy as np
import pytest

from tests.support import models
from tests.support.servers import Command, Server

pytestmark = pytest.mark.slow


def libraries(pid):
    return Path(f"/proc/{pid}/maps").read_text()


@pytest.mark.parametrize("link", ["shm", pytest.param("gloo", marks=pytest.mark.slow)])
def test_real_processes_on_interpreted_kernels_match_transformers(tiny, link):
    prompt = models.random_tokens(0, 18)
    with Server(tiny, "--kernels=triton", f"--link={link}", "--max-model-len=64") as server:
        options = {"echo": True, "logprobs": 0, "max_tokens": 2, "temperature": 0, "return_token_ids": True}
        (choice,) = server.ready().sdk.complete(prompt, **options).choices
        cluster = server.sdk.cluster()
        for process in (*cluster.routers, *cluster.workers):
            assert "libtriton" in libraries(process.pid)
        assert {worker.instruction_set for worker in cluster.workers} == {"interpreted"}
    tokens = prompt + choice.token_ids
    expected = models.oracle_logits(models.build("granitemoe"), tokens).log_softmax(1)
    assert choice.token_ids == expected[-3:-1].argmax(1).tolist()
    np.testing.assert_allclose(
        [s.logprob for s in choice.logprobs[1:]], expected[range(19), tokens[1:]], atol=1e-4, rtol=0
    )
    assert all(worker.rows for worker in cluster.workers)


def test_a_cpu_server_never_imports_triton(scripted):
    scripted.sdk.chat("hi", max_tokens=2)
    for process in (scripted.process, *scripted.process.children()):
        assert "libtriton" not in libraries(process.pid), process.cmdline()


def test_a_missing_gpu_is_named(tiny):
    for arguments in [("serve", tiny, "--devices=0"), ("worker", "--join=127.0.0.1:9", "--device=cuda:0")]:
        with Command(*arguments) as command:
            assert "there is no cuda:0" in command.failure()
