"""Every arrangement of real processes gives the bits that one process gives."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from expertd.router.engine.sequence import EngineRequest
from tests.support import models
from tests.support.engines import Parts, generate
from tests.support.servers import Server

pytestmark = pytest.mark.slow

PROMPTS = [models.random_tokens(n, 20 + 9 * n) for n in range(16)]


@pytest.fixture(scope="module")
def expected(tiny):
    parts = Parts(tiny)
    requests = [
        EngineRequest(prompt, 12, temperature=0.9, seed=n, logprobs=0) for n, prompt in enumerate(PROMPTS)
    ]
    return [
        [(o.token, o.score.logprob) for o in generate(parts.engine(), [request])[0]] for request in requests
    ]


@pytest.mark.parametrize(("workers", "link"), [(0, "local"), (1, "shm"), (2, "gloo"), (3, "shm")])
def test_alone_and_among_15_with_a_cold_and_a_warm_cache(tiny, expected, workers, link):
    def ask(n):
        options = {"max_tokens": 12, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
        answer = server.sdk.complete(PROMPTS[n], temperature=0.9, seed=n, **options)
        (choice,) = answer.choices
        assert (
            list(zip(choice.token_ids, [score.logprob for score in choice.logprobs], strict=True))
            == expected[n]
        )
        return answer.usage.cached_tokens

    environment = {"EXPERTD_WORKERS": str(workers), "EXPERTD_LINK": link.replace("local", "auto")}
    with Server(tiny, "--max-batch-tokens=100", env=environment) as server, ThreadPoolExecutor(16) as threads:
        assert [worker.link for worker in server.ready().sdk.cluster().workers] == [link] * max(workers, 1)
        assert ask(15) == 0
        assert list(threads.map(ask, range(16))) == [0] * 15 + [144]
        assert min(threads.map(ask, range(16))) >= 16
        assert all(worker.rows > 0 for worker in server.sdk.cluster().workers)
