"""The transformers backend, in a real server."""

import psutil
import pytest

from tests.support import hf, models
from tests.support.servers import Server

pytestmark = pytest.mark.slow


def test_a_hybrid_streams_the_same_while_it_offloads_and_loses_a_worker(tmp_path):
    folder = models.save(hf.build("kimi_linear"), tmp_path)
    with Server(folder, "--workers=2", "--threads=1", "--expert-memory=100KiB") as server:
        asked = {"seed": 1, "max_tokens": 60, "ignore_eos": True, "return_token_ids": True}
        expected = server.ready().sdk.complete("Once", **asked).choices[0].token_ids
        assert "runs through transformers, which may be slower" in server.output
        workers = server.sdk.cluster().workers
        assert all(one.misses and 0 < one.resident_bytes <= 100 << 10 for one in workers)

        tokens = []
        for count, chunk in enumerate(server.sdk.complete_stream("Once", **asked)):
            tokens += [token for choice in chunk.choices for token in choice.token_ids or ()]
            if count == 3:
                psutil.Process(workers[0].pid).kill()
                assert server.router().running
        assert tokens == list(expected) and len(tokens) == 60

        prompt = models.random_tokens(0, 70)
        turns = [
            server.openai.completions.create(model=server.model, prompt=prompt, max_tokens=1) for _ in "ab"
        ]
        assert [turn.usage.prompt_tokens_details.cached_tokens for turn in turns] == [0, 48]
