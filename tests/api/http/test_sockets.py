"""Headers, silence, unread output and origins: what is decided before a route, or beneath it."""

import asyncio
import contextlib
import json
import resource
import socket
import time

import httpx
import pytest
import uvicorn
from uvicorn.server import ServerState

from expertd.api.http.client_socket import (
    HEAD_SECONDS,
    KEEP_ALIVE_SECONDS,
    MAX_HEAD,
    UNREAD_SECONDS,
    ClientSocket,
)
from expertd.api.http.replies import PartsReply
from tests.api.http.loads import INFER, MIB, growth_under
from tests.support.servers import Command, free_port
from tests.support.waiting import wait_for

GET = b"GET /health/live HTTP/1.1\r\nHost: x\r\n"


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), 60)


def test_endless_headers_get_an_early_431(agent):
    sent = 0
    with growth_under(agent.front, 10 * MIB), connect(agent.url) as connection:
        connection.sendall(GET)
        with contextlib.suppress(ConnectionError):
            while sent < 300 * MIB:
                sent += connection.send(b"X-Padding: %s\r\n" % (b"a" * 1000) * 1000)
        head, _, body = connection.recv(9999).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431") and "32 KiB" in json.loads(body)["error"]["message"]
    assert sent < 30 * MIB  # what the sockets' buffers took


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"Cookie: " + b"a" * (MAX_HEAD - 100), b"200"),
        (b"Cookie: " + b"a" * MAX_HEAD, b"431"),
        (b"no header", b"400"),
    ],
    ids=["large", "too large", "malformed"],
)
def test_headers_that_come_in_one_piece_have_the_same_limit(agent, rest, status):
    with connect(agent.url) as connection:
        connection.sendall(GET + rest + b"\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 " + status


def test_without_a_key_only_the_servers_own_page_may_call(scripted, agent):
    port = httpx.URL(scripted.url).port
    for origin, host, allowed in [
        (None, "evil.example", True),
        (f"http://127.0.0.1:{port}", None, True),
        *((f"http://{name}:{port}", f"{name}:{port}", True) for name in ("localhost", "[::1]")),
        *((f"http://{name}", name, True) for name in ("192.168.1.9", "desktop", "desktop.local")),
        ("https://evil.example", None, False),
        ("http://127.0.0.1:1", None, False),
        *((f"http://{name}", name, False) for name in ("evil.example", "localhost.evil.example", "[")),
        ("null", None, False),
    ]:
        headers = {name: value for name, value in [("Origin", origin), ("Host", host)] if value}
        statuses = [
            scripted.http.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code,
            scripted.http.post(
                INFER, content="{}", headers=headers | {"Content-Type": "text/plain"}
            ).status_code,
            scripted.http.get("/v1/cluster", headers=headers).status_code,
        ]
        assert statuses == ([200, 404, 200] if allowed else [403] * 3), origin
    assert agent.http.get("/v1/models", headers={"Origin": "https://evil.example"}).status_code == 200


@pytest.mark.slow
def test_silent_connections_lock_nobody_out_and_a_named_origin_needs_no_key():
    url, origin = f"http://127.0.0.1:{(port := free_port())}", "https://app.example"
    options = f"--router=127.0.0.1:{free_port()}", f"--port={port}", f"--cors-origin={origin}"
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health/live", headers={"Origin": origin}, trust_env=False).is_success

    def is_open(connection):
        connection.setblocking(False)
        try:
            return bool(connection.recv(1))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    with Command("api", *options, prefix=["prlimit", "--nofile=512:1024"]) as front:
        wait_for(answers, 90)
        assert front.process.rlimit(resource.RLIMIT_NOFILE) == (1024, 1024)
        with growth_under(front.process, 50 * MIB), contextlib.ExitStack() as stack:
            silent = [stack.enter_context(connect(url)) for _ in range(1100)]
            wait_for(answers, 60)
            assert any(map(is_open, silent[:1000]))  # so it did not wait for their timeouts
            wait_for(lambda: not any(map(is_open, silent)), 90)


@contextlib.asynccontextmanager
async def connected(app):
    """Yields a client's socket, and the server's protocol for it, whose clock the test can set."""
    config, state = uvicorn.Config(app, log_config=None, ws="none", lifespan="off"), ServerState()
    loop = asyncio.get_running_loop()
    async with await loop.create_server(lambda: ClientSocket(config, state, {}), "127.0.0.1", 0) as server:
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            client.connect(server.sockets[0].getsockname())
            client.setblocking(False)
            await until(lambda: state.connections)
            (protocol,) = state.connections
            yield client, protocol
            await until(lambda: not state.connections and not state.tasks)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def closes_after(protocol, seconds):
    protocol.enforce_deadlines(time.monotonic() + seconds)
    return protocol.transport.is_closing()


@pytest.mark.parametrize("reused", [False, True])
def test_headers_that_trickle_in_time_out(reused):
    async def run():
        async with connected(PartsReply([b"ok"], {})) as (client, protocol):
            if reused:
                client.send(GET + b"\r\n")
                await until(lambda: protocol.cycle and protocol.cycle.response_complete)
            client.send(GET)
            await until(lambda: protocol.conn.trailing_data[0])
            limit = HEAD_SECONDS + (KEEP_ALIVE_SECONDS if reused else 0)
            assert not closes_after(protocol, protocol.idle_since - time.monotonic() + limit - 1)
            assert closes_after(protocol, limit + 1)

    asyncio.run(run())


def test_a_client_that_reads_nothing_is_dropped_and_one_that_reads_slowly_is_not():
    async def run():
        async with connected(PartsReply(iter(lambda: bytes(MIB), None), {})) as (client, protocol):
            client.send(GET + b"\r\n")
            for minutes in range(1, 4):
                await until(protocol.transport.get_write_buffer_size)
                assert not closes_after(protocol, minutes * (UNREAD_SECONDS + 1))
                wanted = 300_000
                while wanted > 0:
                    wanted -= len(await asyncio.get_running_loop().sock_recv(client, wanted))
            later = iter(range(1000, 10**9, UNREAD_SECONDS + 1))
            await until(lambda: closes_after(protocol, next(later)))

    asyncio.run(run())
