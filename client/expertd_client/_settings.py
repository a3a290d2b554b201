"""Checks what a client is given, and fills in the rest from the environment."""

import os
import re
from typing import TypedDict

import httpx

_DEFAULT_URL = "http://127.0.0.1:8000"
_CONNECT_TIMEOUT = 10.0
_LOOPBACK = re.compile(r"http://(127\.[\d.]+|localhost|\[::1\])(:|/|$)")


class HttpSettings(TypedDict):
    base_url: str
    headers: dict[str, str]
    timeout: httpx.Timeout
    limits: httpx.Limits
    trust_env: bool


def http_settings(url: str | None, api_key: str | None, timeout: float) -> HttpSettings:
    base = _base_url(url or os.environ.get("EXPERTD_URL") or _DEFAULT_URL)
    return HttpSettings(
        base_url=base,
        trust_env=not _LOOPBACK.match(base),  # loopback never goes through a proxy
        headers=_authorization(api_key or os.environ.get("EXPERTD_API_KEY") or ""),
        timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT)),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
    )


def _base_url(given: str) -> str:
    text = given.strip()
    try:
        url = httpx.URL((text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1"))
        if url.scheme not in ("http", "https"):
            raise ValueError("it must start with http:// or https://, and a host")
        if not url.host or "%20" in url.host:
            raise ValueError("it has no valid host")
        if url.port is not None and not 0 < url.port < 65536:
            raise ValueError("its port must be from 1 to 65535")
    except (httpx.InvalidURL, ValueError) as error:
        raise ValueError(f"{given!r} is not a URL: {error}") from None
    return str(url).rstrip("/")


def _authorization(given: str) -> dict[str, str]:
    key = given.strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("the API key must be one line of printable ASCII")
    return {"Authorization": f"Bearer {key}"} if key else {}
