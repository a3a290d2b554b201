import asyncio
import pickle
import signal
import sys
import threading

import pytest

from expertd_client import AsyncClient, BatchError, Client, RequestError
from tests.sdk.stub import echo, refusal
from tests.support.waiting import wait_for

LONG = {"n": 16, "ignore_eos": True, "temperature": 0, "concurrency": 2}


def test_a_batch_gives_what_single_calls_give(connect, scripted):
    sdk, prompts = connect(scripted.url), ["<fox>", "<turn>", "<stop>"] * 2
    options = {"temperature": 0, "logprobs": 1, "n": 2}
    for batch, single in [(sdk.chat_batch, sdk.chat), (sdk.complete_batch, sdk.complete)]:
        answers = batch(iter(prompts), concurrency=4, **options)
        assert [one.choices for one in answers] == [single(one, **options).choices for one in prompts]
        assert batch([], progress=True) == []


def test_a_failure_loses_no_other_result(connect, scripted):
    sdk, prompts = connect(scripted.url), ["<turn>", "refuse", "<turn>"]
    with pytest.raises(BatchError, match=r"1 of 3 requests failed, first at index 1: .*not that") as caught:
        sdk.chat_batch(prompts, concurrency=1, temperature=0)
    error = pickle.loads(pickle.dumps(caught.value))
    assert list(error.errors) == [1]
    for first, failed, last in error.results, sdk.chat_batch(prompts, temperature=0, return_exceptions=True):
        assert first.text == last.text == "over" and isinstance(failed, RequestError)


@pytest.mark.parametrize("concurrency", [3, 120])
def test_exactly_so_many_run_at_once_and_order_is_kept(connect, stub, concurrency):
    together, running, counts = threading.Barrier(concurrency, timeout=30), set(), []
    overtaken = threading.Event()

    def answer(body):
        running.add(body["prompt"])
        counts.append(len(running))
        if int(body["prompt"]) >= concurrency:
            overtaken.set()
        together.wait()
        if body["prompt"] == "0":  # the first is answered only after the client has a later answer
            assert overtaken.wait(30)
        running.remove(body["prompt"])
        return echo(body)

    stub.answer, prompts = answer, list(map(str, range(2 * concurrency)))
    assert [one.text for one in connect(stub.url).complete_batch(prompts, concurrency=concurrency)] == prompts
    assert max(counts) == concurrency


def test_a_batch_retries(connect, stub, monkeypatch):
    monkeypatch.setattr("expertd_client._retries._BASE_DELAY", 0)
    stub.first(refusal(429), refusal(503))
    assert [one.text for one in connect(stub.url).complete_batch(["a", "b"])] == ["a", "b"]


def test_mistakes_are_refused_before_anything_is_sent(connect, stub):
    sdk = connect(stub.url)
    for single in ("hi", [{"role": "user", "content": "hi"}], [7, 8]):
        with pytest.raises(TypeError, match="not a single one"):
            sdk.complete_batch(single)
    with pytest.raises(TypeError, match="JSON"):
        sdk.complete_batch(["hi", object()])
    with pytest.raises(ValueError, match="concurrency"):
        sdk.complete_batch(["hi"], concurrency=0)
    assert not stub.requests


@pytest.mark.parametrize(
    ("terminal", "progress", "shown"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_the_progress_bar(connect, stub, capsys, monkeypatch, terminal, progress, shown):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    stub.first(refusal(400))
    connect(stub.url).complete_batch(["a", "b"], progress=progress, return_exceptions=True)
    out, err = capsys.readouterr()
    assert (out, err.split("\r")[-1].rstrip(" \n")) == ("", f"[{'#' * 24}] 2/2, 1 failed" if shown else "")


def assert_given_up(server, steps_before):
    """Either of the batch's first requests would take a step for each token of the context."""
    wait_for(lambda: server.router().running == 0)
    assert server.router().steps - steps_before < server.sdk.models()[0].max_model_len / 2


def test_ctrl_c_stops_a_batch_and_its_generations(scripted):
    def interrupt():
        wait_for(lambda: scripted.router().running == 32)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    steps = scripted.router().steps
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with Client(scripted.url) as client:
        try:
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                client.complete_batch(["hi"] * 50, **LONG)
        finally:
            signal.signal(signal.SIGINT, usual)
        wait_for(lambda: all(thread.name != "expertd-batch" for thread in threading.enumerate()))
        assert_given_up(scripted, steps)


def test_cancelling_stops_a_batch_and_its_generations(scripted):
    async def main():
        steps = scripted.router().steps
        async with AsyncClient(scripted.url) as client:
            batch = asyncio.create_task(client.complete_batch(["hi"] * 50, **LONG))
            await asyncio.to_thread(wait_for, lambda: scripted.router().running == 32)
            batch.cancel()
            with pytest.raises(asyncio.CancelledError):
                await batch
            assert asyncio.all_tasks() == {asyncio.current_task()}
            await asyncio.to_thread(assert_given_up, scripted, steps)

    asyncio.run(main())
