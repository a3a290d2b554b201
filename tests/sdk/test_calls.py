import json
from types import MappingProxyType

import httpx
import pytest
import torch

from expertd_client import Completion, RequestError
from tests.sdk.stub import events
from tests.support.agents import KEY, WEATHER
from tests.support.layers import CASES, distance
from tests.support.servers import Server

TOOLS = [{"type": "function", "function": WEATHER}]


def test_chat_and_completion_streamed_and_not(connect, scripted):
    sdk = connect(scripted.url)
    options = {"temperature": 0, "logprobs": 2, "n": 2, "return_token_ids": True, "return_experts": True}
    for whole, stream in [(sdk.chat, sdk.chat_stream), (sdk.complete, sdk.complete_stream)]:
        answer, chunks = whole("<fox>", **options), list(stream("<fox>", **options))
        assert answer.text == "".join(chunk.text for chunk in chunks) == "🦊語a\u2028b"
        joined, first = Completion.join(chunks), answer.choices[0]
        assert (joined.choices, joined.usage) == (answer.choices, answer.usage)
        assert len(first.logprobs[0].top) == 2
        assert len(first.experts) == len(first.token_ids) == len(first.logprobs)


def test_the_prompts_experts(connect, scripted):
    sdk, options = connect(scripted.url), {"echo": True, "max_tokens": 1, "return_experts": True}
    for answer in (
        sdk.complete([7, 8, 9], **options),
        Completion.join(sdk.complete_stream([7, 8, 9], **options)),
    ):
        assert [list(map(len, token)) for token in answer.choices[0].prompt_experts] == [[3, 3]] * 3


def test_reasoning_and_tool_calls(connect, agent):
    sdk, asked = connect(agent.url, api_key=KEY), [{"role": "user", "content": "<ask>"}]
    for answer in (sdk.chat(asked, tools=TOOLS), Completion.join(sdk.chat_stream(asked, tools=TOOLS))):
        choice = answer.choices[0]
        assert (answer.reasoning, answer.text) == ("Let me see.", "One moment.")
        (call,) = choice.tool_calls
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"}) and call.id
        history = [*asked, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "<turn>"}]
        tokens = agent.http.post("/tokenize", json={"messages": history}).json()["tokens"]
        prompt = agent.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
        assert "Let me see." in prompt and "Oslo" in prompt
        assert sdk.chat(history, tools=TOOLS).text == "over"


def test_options_and_extra_body_reach_the_server(connect, scripted):
    sdk = connect(scripted.url)
    biased = sdk.complete("hi", logit_bias=MappingProxyType({70: 100}), max_tokens=2, return_token_ids=True)
    assert biased.choices[0].token_ids == [70, 70]
    longer = sdk.chat("hi", max_tokens=1, ignore_eos=True, extra_body={"max_tokens": 3})
    assert longer.usage.completion_tokens == 3
    with pytest.raises(RequestError, match="min_p"):
        sdk.chat("hi", min_p=7)


def test_habits_from_openais_client_work_or_are_explained(connect, scripted):
    sdk = connect(scripted.url)
    for call in (sdk.chat, sdk.complete):
        assert call("hi", max_tokens=1, logprobs=False).choices[0].logprobs is None
        assert len(call("hi", max_tokens=1, logprobs=True).choices[0].logprobs) == 1
        for option in ("stream", "top_logprobs"):
            with pytest.raises(TypeError, match=option):
                call("hi", **{option: 1})


def test_cluster_experts_and_models(connect, scripted):
    sdk = connect(f"{scripted.url}/v1/")
    assert sdk.url == scripted.url
    before = sdk.cluster()
    sdk.complete([7, 8, 9, 10], max_tokens=1)
    after = sdk.cluster()
    assert [model.id for model in sdk.models()] == [scripted.model]
    assert len(sdk.experts()) == 16
    assert [(w.state, w.link, w.experts, w.resident_experts) for w in after.workers] == [
        ("ready", "shm", 8, 8)
    ] * 2
    assert len({after.routers[0].pid, *(worker.pid for worker in after.workers)}) == 3
    assert sum(w.rows for w in after.workers) - sum(w.rows for w in before.workers) == 4 * 2 * 3


@pytest.fixture(scope="module")
def served_layer():
    case = CASES["scattermoe-glumlp-bias"]
    settings = [f"--set={setting}" for setting in case.settings]
    with Server(*case.files, *settings, "--workers=1", "--threads=1") as server:
        yield server.ready().url, case


@pytest.mark.slow
def test_a_layer(connect, served_layer):
    url, case = served_layer
    sdk, (x, expected) = connect(url), case.calls()[0]
    (info,) = sdk.layers()
    layer = sdk.layer(info.name)
    assert distance(torch.from_numpy(layer(x.numpy(), **case.extras)), expected) <= 1e-4
    y = layer(x.clone().requires_grad_(), **case.extras)
    assert distance(y.detach(), expected) <= 1e-4
    with pytest.raises(RuntimeError, match="inference only"):
        y.sum().backward()
    with pytest.raises(TypeError, match="topk"):
        layer(x, topk=1)


def test_answers_shaped_as_llama_servers(connect):
    head = {"id": "a", "model": "m"}
    opening = {"index": 0, "finish_reason": None, "delta": {"role": "assistant", "content": None}}
    last = {"index": 0, "finish_reason": "length", "text": "hi"}
    usage = {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 4}
    ending = head | {"choices": [last], "usage": usage, "timings": {}}
    responses = [
        httpx.Response(200, json=ending),
        httpx.Response(200, text=events(head | {"choices": [opening]}, ending, "[DONE]")),
    ]
    sdk = connect(transport=httpx.MockTransport(lambda request: responses.pop(0)))
    for answer in (sdk.complete("hi"), Completion.join(sdk.chat_stream("hi"))):
        assert (answer.text, answer.usage.completion_tokens, answer.usage.cached_tokens) == ("hi", 1, 0)
