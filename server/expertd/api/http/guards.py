"""Admission middleware: checks the API key or the origin, the queue limit, and the body's size and pace."""

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
import time
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from expertd.api.http import records
from expertd.api.http.byte_budget import BudgetShare, ByteBudget
from expertd.api.http.errors import ApiError
from expertd.api.http.queue import Queue
from expertd.api.http.transport import MAX_BODY, MAX_TENSOR_BODY, is_oip
from expertd.api.routes.page import is_page

_BODY_TIMEOUT = 30  # seconds without a byte of an unfinished body
_SLOWEST_BODY = 32 << 10  # bytes a second, on average, after that time
_PRIVATE_DOMAINS = (".localhost", ".local", ".lan", ".internal", ".home.arpa")
_PUBLIC = frozenset({"/health", "/health/live", "/v2/health/live", "/v2/health/ready", "/metrics"})


class Guards:
    def __init__(
        self, app: ASGIApp, key: str | None, origins: Sequence[str], queue: Queue, budget: ByteBudget
    ) -> None:
        """`budget` is for what open requests hold: their bodies, and then their prompts or tensors."""
        self._app, self._origins, self._budget = app, origins, budget
        self._key = _digest(key) if key else None
        self._queue = queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.ExitStack() as held:
            try:
                self._authorise(scope)
                if self._key is None:
                    self._check_origin(scope)
                if scope.get("method") == "POST":
                    held.enter_context(self._queue.enter())
                    scope["share"] = held.enter_context(self._budget.share())
            except ApiError as error:
                records.note_refusal(error)
                await error.response(scope["path"])(scope, receive, send)
            else:
                await self._app(scope, _limited(scope, receive), send)

    def _authorise(self, scope: Scope) -> None:
        if self._key is None or scope["path"] in _PUBLIC or is_page(scope["path"]):
            return
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not sum(hmac.compare_digest(_digest(key), self._key) for key in offered):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    def _check_origin(self, scope: Scope) -> None:
        """Without a key, any page that the user visits could otherwise drive the server."""
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins:
            return
        if not _is_own_page(origin, headers.get("host", "")):
            message = (
                "Pages of this origin may not call the server. Name it with --cors-origin, or set a key."
            )
            raise ApiError(403, message, code="origin_not_allowed")


def share_of(scope: Scope) -> BudgetShare:
    """What a POST holds of the budget. It is released when the response has been sent."""
    share: BudgetShare = scope["share"]
    return share


def _is_own_page(origin: str, host: str) -> bool:
    """Anyone can point a public name at this host, so only an address or a private name proves anything."""
    try:
        page = urlsplit(origin)
        if page.scheme not in ("http", "https") or page.netloc != host.lower():
            return False
        name = page.hostname or ""
        if "." in name and not name.endswith(_PRIVATE_DOMAINS):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: str) -> bytes:
    """Keys are compared as digests, so that timing does not reveal even their length."""
    return hashlib.sha256(key.encode()).digest()


def _limited(scope: Scope, receive: Receive) -> Receive:
    received, waited = 0, 0.0
    limit = MAX_TENSOR_BODY if is_oip(scope["path"]) else MAX_BODY
    unfinished = True
    declared = int(dict(scope["headers"]).get(b"content-length", 0))

    async def counted() -> Message:
        nonlocal received, waited, unfinished
        if declared <= limit:
            behind, started = max(waited - received / _SLOWEST_BODY, 0), time.monotonic()
            try:
                async with asyncio.timeout(_BODY_TIMEOUT - behind if unfinished else None):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, "The body stopped arriving, or arrives too slowly.") from None
            waited += time.monotonic() - started
            unfinished = message.get("more_body", False)
            received += len(message.get("body", b""))
            if received <= limit:
                return message
        raise HTTPException(413, f"The body is larger than {limit >> 20} MiB.")

    return counted
