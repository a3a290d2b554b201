import contextlib
import pickle
import socket
from email.utils import formatdate

import httpx
import pytest

from expertd_client import (
    AuthenticationError,
    RateLimited,
    RequestError,
    ServerError,
    Timeout,
    TransportError,
    Unavailable,
)
from expertd_client._errors import parse_retry_after
from expertd_client._retries import RetryPolicy
from tests.sdk.stub import chunk, events, refusal
from tests.support.agents import KEY
from tests.support.waiting import wait_for


def test_a_bad_request_raises_at_the_call(connect, scripted):
    sdk = connect(scripted.url)
    for call in (sdk.chat, sdk.chat_stream):
        with pytest.raises(RequestError) as caught:
            call("hi", top_p=7)
        assert (caught.value.status, caught.value.param) == (400, "top_p")
        assert pickle.loads(pickle.dumps(caught.value)).param == "top_p"


def test_the_key(connect, agent, monkeypatch):
    monkeypatch.setenv("EXPERTD_API_KEY", f"{KEY}\n")
    assert connect(agent.url).cluster().ready
    with pytest.raises(AuthenticationError):
        connect(agent.url, api_key="wrong").cluster()


def test_a_closed_port_is_no_timeout(connect):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        with pytest.raises(TransportError) as caught:
            connect(f"127.0.0.1:{port.getsockname()[1]}").cluster()
        assert not isinstance(caught.value, Timeout)


@pytest.mark.slow
def test_a_silent_port_times_out(connect):
    with socket.create_server(("127.0.0.1", 0)) as port, pytest.raises(Timeout):
        connect(f"127.0.0.1:{port.getsockname()[1]}", timeout=0.3).cluster()


@pytest.mark.parametrize("text", ["<html>", "[]", "{}"])
def test_an_answer_from_something_else(connect, stub, text):
    stub.first((200, {}, text))
    with pytest.raises(TransportError, match="did not answer as expertd does"):
        connect(stub.url).complete("hi")


def test_bad_settings_get_one_line(connect):
    for url in ("ftp://localhost", "http://", "http://:80", "localhost:x", "localhost:99999", "a b", "a\nb"):
        with pytest.raises(ValueError, match=r"\A.* is not a URL: .*\Z"):
            connect(url)
    for key in ("sésame", "two\nlines"):
        with pytest.raises(ValueError, match=r"\Athe API key must be one line of printable ASCII\Z"):
            connect(api_key=key)
    with pytest.raises(ValueError, match="retries"):
        connect(retries=-1)


def test_a_full_queue_is_waited_out(connect, agent, backoff):
    def drain():
        crowd.close()
        wait_for(lambda: not is_full())

    def is_full():
        return agent.http.post("/tokenize", json={"prompt": "hi"}).status_code == 429

    def add_unfinished_request():
        connection = crowd.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(agent.url).port)))
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n")
        connection.sendall(f"X-Api-Key: {KEY}\r\n\r\n".encode())

    backoff.wait = drain
    with contextlib.ExitStack() as crowd:
        wait_for(lambda: add_unfinished_request() or is_full())
        with pytest.raises(RateLimited) as caught:
            connect(agent.url, api_key=KEY, retries=0).chat("<turn>")
        assert pickle.loads(pickle.dumps(caught.value)).retry_after == 1
        assert connect(agent.url, api_key=KEY, retries=4).chat("<turn>").text == "over"
        assert backoff.delays


def test_a_stream_is_retried_until_it_begins_and_never_after(connect, stub, backoff):
    failure = {"error": {"message": "no worker", "code": "unavailable"}}
    stub.first(refusal(503, retry_after=1), (200, {}, events(chunk("a"), failure)))
    stream = connect(stub.url, retries=5).complete_stream("hi")
    assert next(stream).text == "a"
    with pytest.raises(Unavailable, match="no worker"):
        next(stream)
    (delay,) = backoff.delays
    assert len(stub.requests) == 2 and delay >= 1


@pytest.mark.parametrize(
    ("status", "kind", "tries"),
    [(429, RateLimited, 3), (503, Unavailable, 3), (400, RequestError, 1), (500, ServerError, 1)],
)
def test_only_transient_failures_are_retried_and_only_twice(connect, stub, backoff, status, kind, tries):
    stub.answer = lambda body: refusal(status)
    with pytest.raises(kind):
        connect(stub.url).complete("hi")
    assert len(stub.requests) == tries


def test_a_long_retry_after_is_left_to_the_caller(connect, stub):
    in_2100 = 4_102_444_800
    date = formatdate(in_2100, usegmt=True)
    stub.first(refusal(429, retry_after=date))
    with pytest.raises(RateLimited) as caught:
        connect(stub.url).complete("hi")
    assert 3600 < caught.value.retry_after < in_2100
    assert parse_retry_after(date, now=in_2100 - 3600) == 3600


@pytest.mark.parametrize(("retried", "longest"), [(0, 0.5), (1, 1), (4, 8), (2000, 8)])
def test_delays_are_spread_over_a_span_that_doubles_up_to_a_limit(retried, longest):
    delays = [RetryPolicy(9999).delay(Unavailable("", 503), retried) for _ in range(500)]
    assert 0 <= min(delays) < longest * 0.25 < longest * 0.75 < max(delays) <= longest
