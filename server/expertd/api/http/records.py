"""Middleware for request ids, the access log and the request counter. It never logs a request's text."""

import logging
import re
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from expertd.api import metrics
from expertd.api.http.errors import ApiError
from expertd.api.http.transport import CLIENT_LEFT
from expertd.runtime import logs

log = logging.getLogger(logs.REQUESTS)
_HEADER = b"x-request-id"
# Probes, scrapers, browsers and the page ask for these again and again, whatever the answer.
_POLLED = re.compile(r"(/v2)?/health.*|/v2/models/.*/ready|/metrics|/v1/(cluster|experts)|/favicon\.ico")
_USERS_KEY = re.compile(r"(logit_bias|metadata)\..*", re.DOTALL)


@dataclass
class Record:
    id: str
    started: float = field(default_factory=time.perf_counter)
    status: int = CLIENT_LEFT
    failure: int | None = None  # the status that a stream would have had, had it failed before it began
    fields: dict[str, object] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)  # the body's unknown fields, percent-encoded


current: ContextVar[Record] = ContextVar("record")


def refusal(error: ApiError) -> dict[str, object]:
    """The log's fields for an error. Its message may quote the user, so that is left out."""
    return {"reason": error.reason, "param": _plain(_USERS_KEY.sub(r"\1", error.param or ""))}


def note_refusal(error: ApiError) -> None:
    current.get().fields |= refusal(error)


def log_request(fields: dict[str, object]) -> None:
    log.info("a request ended", extra={"fields": fields})


def _plain(text: str) -> str:
    return quote(text[:100], "/[]:", errors="replace")


class Recorder:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"]).get(_HEADER, b"")
        record = Record(
            given.decode() if re.fullmatch(rb"[\w.:/+=-]{1,128}", given) else secrets.token_hex(12)
        )
        current.set(record)
        logs.request_id.set(record.id)
        status = 500

        async def marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_HEADER, record.id.encode())]
                if record.ignored:
                    message["headers"].append((b"x-ignored-fields", ", ".join(record.ignored).encode()))
            elif not message.get("more_body"):
                record.status = record.failure or status
            await send(message)

        try:
            await self._app(scope, receive, marked)
        finally:
            if scope["method"] == "POST":
                metrics.REQUESTS.labels(record.status).inc()
            if _is_logged(scope, record):
                seconds = round(time.perf_counter() - record.started, 3)
                route = {"method": _plain(scope["method"]), "path": _plain(scope["path"])}
                log_request(route | {"status": record.status, "seconds": seconds} | record.fields)


def _is_logged(scope: Scope, record: Record) -> bool:
    """Every POST is, and any other request that is refused, unless it is a poll."""
    if scope["method"] == "POST":
        return True
    refused = 400 <= record.status < CLIENT_LEFT or record.status == 500
    return refused and not _POLLED.fullmatch(scope["path"])
