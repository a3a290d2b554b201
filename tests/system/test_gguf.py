"""A split GGUF model in mixed K types, through real processes."""

import numpy as np
import psutil
import pytest

from expertd.router.engine.sequence import EngineRequest
from tests.support import ggufs, models
from tests.support.engines import Parts, generate
from tests.support.servers import Server

pytestmark = pytest.mark.slow

PROMPT, TOKENS = models.random_tokens(0, 30), 1000
OPTIONS = {"temperature": 0.9, "seed": 1, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}


def test_offload_failover_and_a_single_layer_give_the_bits_of_one_process(tmp_path):
    ggufs.write(tmp_path / "m-Q4_K_M.gguf", *ggufs.granite(ggufs.K_MIX), split_max_tensors=10)
    files = sorted(tmp_path.iterdir())
    parts = Parts(files[0])
    (alone,) = generate(parts.engine(), [EngineRequest(PROMPT, TOKENS, temperature=0.9, seed=1, logprobs=0)])
    x = np.random.default_rng(0).normal(size=(5, 256)).astype(np.float32)
    rows, ids, weights = parts.decoder.bodies[3].gate(x, None)  # each layer has attention, then experts
    expected = parts.dispatcher.submit(1, rows, ids, weights).result().copy()

    options = "--workers=2", "--threads=1", "--expert-memory=300KiB"
    with Server(files[-1], *options, env={"XDG_CACHE_HOME": str(tmp_path)}) as server:
        sdk = server.ready().sdk
        assert sdk.chat([{"role": "user", "content": "ab"}], max_tokens=2).model == str(files[-1])
        assert (sdk.layer("model.layers.1.block_sparse_moe")(x) == expected).all()

        victim, answer = psutil.Process(sdk.cluster().workers[0].pid), []
        for number, chunk in enumerate(sdk.complete_stream(PROMPT, max_tokens=TOKENS, **OPTIONS)):
            if number == 0:
                victim.kill()
            for choice in chunk.choices:
                answer += zip(choice.token_ids, (score.logprob for score in choice.logprobs), strict=True)
        assert answer == [(output.token, output.score.logprob) for output in alone]
        cluster = sdk.cluster()
        assert cluster.routers[0].worker_failovers == 1
        assert sum(worker.misses for worker in cluster.workers) > 0
    assert sorted(tmp_path.iterdir()) == files
