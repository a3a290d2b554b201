"""What an operator sees: the log of requests, and /docs."""

import logging
import re

import pytest

from expertd.runtime import logs
from tests.support.waiting import wait_for

SECRET = "xyzzy"


def logged(server, name, method, path, **options):
    """Sends a request, and returns the fields of its line."""
    server.http.request(method, path, headers={"X-Request-Id": name} | options.pop("headers", {}), **options)
    (line,) = wait_for(lambda: re.findall(f"a request ended request_id={name} (.*)\n", server.output))
    return dict(field.split("=") for field in line.split())


@pytest.mark.parametrize("stream", [False, True])
def test_serve_logs_one_line_for_a_request_by_default(agent, stream):
    body = {"prompt": SECRET * 8, "max_tokens": 5, "ignore_eos": True, "stream": stream}
    logged(agent, f"first-{stream}", "POST", "/v1/completions", json=body)
    line = logged(agent, f"second-{stream}", "POST", "/v1/completions", json=body)
    counts = [line[name] for name in ("status", "prompt_tokens", "cached_tokens", "completion_tokens")]
    assert counts == ["200", "40", "32", "5"]
    assert float(line["first_token_seconds"]) <= float(line["seconds"]) and float(line["tokens_per_second"])
    assert SECRET not in agent.output


def test_a_refusal_is_logged_with_its_reason_and_none_of_the_users_text(agent):
    cases = [
        ({"json": {"prompt": "a", "top_p": 7}}, ("400", "less_than_equal", "top_p")),
        ({"json": {"prompt": "a", "model": SECRET}}, ("404", "model_not_found", "model")),
        ({"json": {"prompt": SECRET * 1000}}, ("400", "context_length_exceeded", "prompt")),
        (
            {"json": {"prompt": "a", "logit_bias": {SECRET: 1}}},
            ("400", "string_pattern_mismatch", "logit_bias"),
        ),
        ({"content": SECRET, "headers": {"Content-Type": "application/json"}}, ("400", "not_json", None)),
        ({"headers": {"Authorization": f"Bearer {SECRET}"}}, ("401", "invalid_api_key", None)),
    ]
    for number, (options, expected) in enumerate(cases):
        line = logged(agent, f"refused-{number}", "POST", f"/v1/completions?{SECRET}", **options)
        assert (line["status"], line["reason"], line.get("param")) == expected
    assert logged(agent, "odd-path", "GET", "/a%0Ab%20c=d")["path"] == "/a%0Ab%20c%3Dd"
    assert SECRET not in agent.output


def test_polls_are_not_logged_whatever_their_answer(agent):
    paths = "/health", "/v2/health/ready", "/metrics", "/v1/cluster", "/v1/experts", "/", "/static/main.js"
    for path in paths:
        agent.http.get(path, headers={"X-Request-Id": "poll"})
        agent.http.get(path, headers={"X-Request-Id": "poll", "Authorization": ""})
    logged(agent, "after-polls", "GET", "/nothing")
    assert "request_id=poll" not in agent.output


def test_only_the_level_error_hides_the_requests(monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("expertd", logs.REQUESTS))}
    shown = []
    for level in ("debug", "info", "warning", "error"):
        logs.set_up(level, "text")
        shown.append(logging.getLogger(logs.REQUESTS).isEnabledFor(logging.INFO))
    for logger, before in loggers.items():
        logger.setLevel(before)
    assert shown == [True, True, True, False]


def test_docs_lists_every_route_and_field_and_loads_nothing_from_elsewhere(scripted):
    page, document = scripted.http.get("/docs"), scripted.http.get("/openapi.json").json()
    assert page.headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert "//" not in page.text and "<script" not in page.text
    assert all(f" {path}</code>" in page.text for path in document["paths"])
    fields = document["components"]["schemas"]["ChatBody"]["properties"]
    assert all(f"<code>{field}</code>" in page.text for field in fields)
    assert re.search(r"<code>n</code><td>integer\s*<td>at least 1; at most 128; default 1\n", page.text)
    assert set(re.findall('href="#(.*?)"', page.text)) <= set(re.findall('id="(.*?)"', page.text))
