import contextlib

import pytest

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
