import json
import pickle
import subprocess
import sys
import threading

import httpx
import pytest

import expertd_client
from expertd_client import Client
from tests.support.servers import free_port
from tests.support.waiting import wait_for


def test_chat_and_completion_streamed_and_not(scripted):
    sdk, options = scripted.sdk, {"temperature": 0, "logprobs": 2}
    for whole, stream in [(sdk.chat, sdk.chat_stream), (sdk.complete, sdk.complete_stream)]:
        answer, chunks = whole("<fox>", **options), list(stream("<fox>", **options))
        assert answer.text == "".join(chunk.text for chunk in chunks) == "🦊語a\u2028b"
        assert answer.usage == chunks[-1].usage
        scores = [score for chunk in chunks for choice in chunk.choices for score in choice.logprobs or ()]
        assert scores == answer.choices[0].logprobs and len(scores[0].top) == 2


def test_cluster_and_models(scripted):
    with Client(f"{scripted.url}/v1/") as client:
        before = client.cluster()
        client.complete([7, 8, 9, 10], max_tokens=1)
        after = client.cluster()
        assert [model.id for model in client.models()] == [scripted.model]
    assert [(w.state, w.link, w.experts, w.resident_experts) for w in after.workers] == [
        ("ready", "shm", 8, 8)
    ] * 2
    assert len({after.routers[0].pid, *(worker.pid for worker in after.workers)}) == 3
    assert sum(w.rows for w in after.workers) - sum(w.rows for w in before.workers) == 4 * 2 * 3


def test_errors(scripted):
    for call in (scripted.sdk.chat, scripted.sdk.chat_stream):
        with pytest.raises(expertd_client.RequestError) as caught:
            call("hi", top_p=7)
        assert (caught.value.status, caught.value.param) == (400, "top_p")
        assert pickle.loads(pickle.dumps(caught.value)).param == "top_p"
    with pytest.raises(expertd_client.TransportError):
        Client(f"127.0.0.1:{free_port()}").cluster()


def test_streams_closed_early_release_their_connections(scripted):
    transport = httpx.HTTPTransport(limits=httpx.Limits(max_connections=2))
    with Client(scripted.url, timeout=10, transport=transport) as client:
        options = {"ignore_eos": True, "temperature": 0}
        for _ in range(3):
            with client.chat_stream("hi", **options) as stream:
                next(stream)
            client.chat_stream("hi", **options).close()
            for _ in client.complete_stream("hi", **options):
                break
        assert client.chat("<turn>", temperature=0).text == "over"
        wait_for(lambda: client.cluster().routers[0].running == 0)


def test_a_stream_that_is_cut_short_raises():
    choice = {"index": 0, "text": "a\u2028b", "finish_reason": None, "logprobs": None}
    chunk = json.dumps({"id": "a", "model": "m", "choices": [choice]}, ensure_ascii=False)
    transport = httpx.MockTransport(lambda request: httpx.Response(200, text=f"data: {chunk}\r\n\r\n"))
    stream = Client(transport=transport).complete_stream("hi")
    assert next(stream).text == "a\u2028b"
    with pytest.raises(expertd_client.TransportError, match="ended before"):
        next(stream)


def test_importing_it_loads_nothing_heavy():
    code = "import sys, expertd_client; assert not {'torch', 'numpy', 'grpc', 'expertd'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_stream_can_be_closed_from_another_thread(scripted):
    stream = scripted.sdk.complete_stream("hi", ignore_eos=True, temperature=0, n=16)
    threading.Timer(0.1, stream.close).start()
    assert not any(choice.finish_reason for chunk in stream for choice in chunk.choices)
    wait_for(lambda: scripted.router().running == 0)


def test_a_streams_text_is_that_of_the_first_choice(scripted):
    assert "".join(chunk.text for chunk in scripted.sdk.chat_stream("<turn>", temperature=0, n=2)) == "over"


def test_habits_from_openais_client_work_or_are_explained(scripted):
    for call in (scripted.sdk.chat, scripted.sdk.complete):
        assert call("hi", max_tokens=1, logprobs=False).choices[0].logprobs is None
        assert len(call("hi", max_tokens=1, logprobs=True).choices[0].logprobs) == 1
        for option in ("stream", "top_logprobs"):
            with pytest.raises(TypeError, match=option):
                call("hi", **{option: 1})
