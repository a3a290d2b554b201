import contextlib
from types import SimpleNamespace

import pytest

from expertd_client import _async_client, _client
from tests.sdk.clients import Connector
from tests.sdk.stub import Stub


@pytest.fixture(params=["sync", "async"])
def connect(request):
    with contextlib.closing(Connector(request.param)) as connector:
        yield connector


@pytest.fixture
def stub():
    with Stub() as server:
        yield server
        server.shutdown()


@pytest.fixture
def backoff(monkeypatch):
    """Single calls add their retry delays to `delays`, and call `wait` instead of sleeping."""
    backoff = SimpleNamespace(delays=[], wait=lambda: None)

    def wait(seconds):
        backoff.delays.append(seconds)
        backoff.wait()

    async def sleep(seconds):
        wait(seconds)

    monkeypatch.setattr(_client, "threading", SimpleNamespace(Event=lambda: SimpleNamespace(wait=wait)))
    monkeypatch.setattr(_async_client, "asyncio", SimpleNamespace(sleep=sleep))
    return backoff
