"""Requests with many choices, and answers that are not read."""

import contextlib
import json
import select
import socket
import time

import httpx
import pytest

from tests.api.http.loads import COMPLETIONS, MIB, growth_under
from tests.support import models
from tests.support.servers import Server, open_request
from tests.support.waiting import wait_for


def test_a_batch_takes_one_place_in_the_queue_and_lets_others_pass(agent):
    endless = {"prompt": ["hi"] * 2048, "ignore_eos": True, "max_tokens": 400, "stream": True}
    with agent.http.stream("POST", COMPLETIONS, json=endless) as large:
        assert large.status_code == 200
        assert agent.http.post("/tokenize", json={"prompt": "hi"}).status_code == 200
        assert agent.http.post(COMPLETIONS, json={"prompt": "<turn>"}).status_code == 200
    wait_for(lambda: not agent.router().running)


def test_every_choice_of_a_batch_that_is_started_in_parts_is_answered(scripted):
    body = {"prompt": [[5 + n % 50] for n in range(1500)], "max_tokens": 2, "ignore_eos": True}
    answer = scripted.http.post(COMPLETIONS, json=body | {"temperature": 0, "return_token_ids": True}).json()
    tokens = [choice["token_ids"] for choice in answer["choices"]]
    assert tokens == tokens[:50] * 30 and answer["usage"]["completion_tokens"] == 3000


@pytest.mark.slow
def test_an_unread_stream_pauses_and_then_goes_on_unchanged(scripted):
    body = {"prompt": "hi", "n": 48, "max_tokens": 480, "logprobs": 20, "ignore_eos": True, "seed": 1}
    narrow = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)])
    tokens = [[] for _ in range(48)]
    with (
        httpx.Client(base_url=scripted.url, transport=narrow, timeout=120) as client,
        client.stream("POST", COMPLETIONS, json=body | {"stream": True, "return_token_ids": True}) as stream,
    ):
        wait_for(lambda: not scripted.router().running, 120)
        paused_at = scripted.router().steps
        assert scripted.sdk.complete("<turn>", temperature=0).text == "over"
        for line in stream.iter_lines():
            for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                tokens[choice["index"]] += choice["token_ids"]
    assert scripted.router().steps > paused_at + 20
    whole = scripted.http.post(COMPLETIONS, json=body | {"logprobs": None, "n": 4, "return_token_ids": True})
    assert [choice["token_ids"] for choice in whole.json()["choices"]] == tokens[:4]
    assert set(map(len, tokens)) == {480}


def test_an_answer_that_is_too_large_for_one_piece_is_refused(scripted):
    body = {"prompt": [[5] * 400] * 4, "n": 128, "echo": True, "logprobs": 5, "max_tokens": 1}
    refused = scripted.http.post(COMPLETIONS, json=body)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "answer_too_large")


@pytest.mark.slow
def test_answers_that_are_sent_in_one_piece_share_a_budget(scripted):
    # Each is charged 123 MiB before it starts.
    body = {"prompt": [5] * 100, "n": 127, "echo": True, "logprobs": 20, "max_tokens": 1}
    with contextlib.ExitStack() as stack:
        (router,) = (child for child in scripted.process.children() if "router" in child.cmdline())
        router.suspend()
        stack.callback(router.resume)
        unread = [stack.enter_context(open_request(scripted, body)) for _ in range(7)]
        (refused,), _, _ = select.select(unread, [], [], 60)
        assert b" 429 " in refused.recv(99)
    wait_for(lambda: not (router := scripted.router()).running + router.waiting)
    assert scripted.http.post(COMPLETIONS, json=body | {"n": 16}).status_code == 200


@pytest.mark.slow
def test_choices_share_their_prompt(tmp_path):
    folder = models.save(models.build("granitemoe", max_position_embeddings=32768), tmp_path)
    prompts = [[(n + position) % 20 + 260 for position in range(30_000)] for n in range(4)]
    with Server(folder, "--workers=0") as server:
        server.ready()
        (router,) = (child for child in server.process.children() if "router" in child.cmdline())
        with (
            growth_under(router, 100 * MIB),
            growth_under(server.front, 60 * MIB),
            open_request(server, {"prompt": prompts, "n": 128, "max_tokens": 1}),
        ):
            wait_for(lambda: server.router().waiting > 20)
            time.sleep(2)
