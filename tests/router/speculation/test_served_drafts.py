"""Several tokens of a generation in one step, all the way to an HTTP client."""

import re

import psutil
import pytest

from expertd_client import Completion
from tests.support import models
from tests.support.servers import Server

pytestmark = pytest.mark.slow

# The scripted model goes round this cycle for ever, and a prompt can show it how.
CYCLE = ["<go>", "ok E", "N", "D!", " more"]
PROMPT = "".join(CYCLE) * 8 + "<go>"
GREEDY = {"temperature": 0, "logprobs": 2, "return_token_ids": True, "return_experts": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (first,) = models.tokenizer([(CYCLE, None)]).encode(CYCLE[0])
    return models.save_scripted(tmp_path_factory.mktemp("cycle"), [(CYCLE, first)])


@pytest.fixture(scope="module")
def plain(folder):
    with Server(folder, "--threads=1", "--workers=0", "--speculate=off") as server:
        yield server.ready()


@pytest.fixture(scope="module")
def drafting(folder):
    with Server(folder, "--threads=1", "--workers=2") as server:
        yield server.ready()


def metric(server, name):
    return float(re.search(rf"^expertd_{name}_total\S* (\S+)$", server.http.get("/metrics").text, re.M)[1])


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({"stop": "END"}, 3), ({"stop": " more<go>ok END! more<go>ok E"}, 11), ({"max_tokens": 41}, 41)],
    ids=str,
)
def test_an_answer_ends_in_mid_draft_as_it_does_without(plain, drafting, options, tokens):
    def chunks(server):
        stream = server.sdk.complete_stream(PROMPT, **GREEDY, **{"max_tokens": 99} | options)
        return [(chunk.choices, chunk.usage and chunk.usage.completion_tokens) for chunk in stream]

    generated = metric(drafting, "generated_tokens")
    assert chunks(drafting) == (expected := chunks(plain))
    assert metric(drafting, "generated_tokens") - generated == expected[-1][1] == tokens
    assert 0 < metric(drafting, "router_accepted_tokens") <= metric(drafting, "router_drafted_tokens")
    assert metric(plain, "router_drafted_tokens") == 0


@pytest.mark.parametrize("victim", ["workers", "routers"])
def test_a_killed_process_changes_no_bit(plain, drafting, victim):
    pid, options = getattr(drafting.sdk.cluster(), victim)[0].pid, GREEDY | {"max_tokens": 1500}
    chunks = []
    for chunk in drafting.sdk.complete_stream(PROMPT, **options):
        chunks.append(chunk)
        if len(chunks) == 20:
            psutil.Process(pid).kill()
    assert Completion.join(chunks).choices == plain.sdk.complete(PROMPT, **options).choices
