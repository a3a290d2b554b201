"""The key, CORS, the queue, and clients that are many, slow or odd."""

import asyncio
import re
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import httpx
import pytest

from tests.support.agents import KEY, ORIGIN
from tests.support.servers import Command

PUBLIC = {"/health", "/health/live", "/v2/health/live", "/v2/health/ready", "/metrics"}


def test_every_route_but_the_public_ones_needs_the_key(agent):
    paths = agent.http.get("/openapi.json").json()["paths"]
    routes = [(method, re.sub("{.*}", "x", path)) for path, methods in paths.items() for method in methods]
    wrong_keys = {}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": KEY}, {"x-api-key": b"\xe9"}
    assert paths.keys() > PUBLIC
    with httpx.Client(base_url=agent.url, trust_env=False) as anonymous:
        for method, path in [*routes, ("get", "/openapi.json"), ("get", "/nothing")]:
            for wrong in wrong_keys:
                status = anonymous.request(method, path, headers=wrong).status_code
                assert status == (200 if path in PUBLIC else 401), path
        assert anonymous.get("/v1/models", headers={"x-api-key": KEY}).status_code == 200
    assert not any(KEY in " ".join(child.cmdline()) for child in agent.process.children())


def test_the_page_and_its_files_need_no_key_and_open_nothing_else(agent):
    with httpx.Client(base_url=agent.url, trust_env=False) as anonymous:
        page = anonymous.get("/")
        assert page.headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
        linked = [anonymous.get(path) for path in re.findall(r'(?:src|href)="(.+?)"', page.text)]
        kinds = {one.raise_for_status().headers["Content-Type"].partition(";")[0] for one in linked}
        assert kinds == {"image/svg+xml", "text/css", "text/javascript"}
        for path in ("nothing.js", "..%2Fpage.py", "%2E%2E/v1/cluster"):
            assert anonymous.get(f"/static/{path}").status_code == 404, path
        assert anonymous.get("/staticky").status_code == 401


def test_cors_is_only_for_the_origins_named(agent, scripted):
    def allowed(server, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = httpx.options(f"{server.url}/v1/completions", headers=headers, trust_env=False)
        return response.headers.get("access-control-allow-origin")

    assert allowed(agent, ORIGIN) == ORIGIN
    assert allowed(agent, "https://other.example") is allowed(scripted, ORIGIN) is None


@pytest.mark.slow
def test_a_burst_of_500_gets_whole_answers_or_429(agent):
    async def ask(client, number):
        body = {"prompt": f"hello {number}", "max_tokens": 20, "ignore_eos": True, "stream": number % 2 == 0}
        response = await client.post(
            "/v1/completions", json=body | {"stream_options": {"include_usage": True}}
        )
        if response.status_code == 429:
            assert response.headers["Retry-After"] == "1"
        else:
            assert '"completion_tokens":20,' in response.text
            assert response.text.endswith("[DONE]\n\n" if body["stream"] else "}")
        return response.status_code

    async def burst():
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        options = {"base_url": agent.url, "headers": agent.http.headers, "trust_env": False, "timeout": 120}
        async with httpx.AsyncClient(limits=limits, **options) as client:
            answers = asyncio.gather(*(ask(client, number) for number in range(500)))
            while not answers.done():
                assert (await asyncio.to_thread(agent.http.get, "/health")).status_code == 200
            return Counter(await answers)

    memory = []
    for _ in range(3):
        assert asyncio.run(burst()).keys() == {200, 429}
        memory.append(sum(child.memory_info().rss for child in agent.process.children()))
    assert memory[-1] - memory[0] < 16 << 20
    assert agent.router().kv_blocks_used == 0


@pytest.mark.parametrize(("content", "problem"), [("{% for m in messages %}", "line 1"), ("hello", "no use")])
def test_a_bad_chat_template_is_refused_at_the_start(tmp_path, content, problem):
    (path := tmp_path / "template.jinja").write_text(content)
    with Command("serve", tmp_path, f"--chat-template={path}", "--port=0") as command:
        assert problem in command.failure()


@pytest.mark.slow
def test_a_body_that_stops_arriving_times_out(scripted):
    with socket.create_connection(("127.0.0.1", httpx.URL(scripted.url).port), 90) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_schemathesis_finds_no_server_error(agent, tmp_path):
    command = [Path(sys.executable).parent / "schemathesis", "run", f"{agent.url}/openapi.json"]
    command += ["--checks=not_a_server_error", f"--header=Authorization: Bearer {KEY}", "--seed=1"]
    command += ["--max-examples=40", "--phases=coverage,fuzzing", "--request-timeout=120"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(run.stdout[-3000:])
    assert run.returncode == 0, run.stdout[-6000:]
    assert "Traceback" not in agent.output
