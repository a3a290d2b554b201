"""A schema holds, with the same bits, whatever happens to the request meanwhile."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.servers import Server

pytestmark = pytest.mark.slow
SCHEMA = {"type": "array", "items": {"enum": ["red", "green", 7]}, "minItems": 150, "maxItems": 150}
FORMAT = {"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}}


def test_through_preemption_and_the_loss_of_the_router(tiny):
    def ask(seed, after_20_chunks=lambda: None):
        options = {"model": server.model, "seed": seed, "frequency_penalty": 0.1, "response_format": FORMAT}
        stream = server.openai.chat.completions.create(
            messages=[{"role": "user", "content": "a"}], stream=True, **options
        )
        parts = []
        for chunk in stream:
            parts.append(chunk.choices[0].delta.content)
            if len(parts) == 20:
                after_20_chunks()
        return "".join(parts)

    with Server(tiny, "--workers=0", "--kv-memory=640KiB") as server, ThreadPoolExecutor(4) as threads:
        router = server.ready().router()
        alone = list(map(ask, range(4)))
        assert [len(json.loads(text)) for text in alone] == [150] * 4
        assert list(threads.map(ask, range(4))) == alone and server.router().preemptions > 0
        assert ask(0, psutil.Process(router.pid).kill) == alone[0]
        assert "expertd_resumed_generations_total 1.0" in server.http.get("/metrics").text
