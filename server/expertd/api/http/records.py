"""Middleware for request ids, the access log and the request counter. It never logs a request's text."""

import logging
import re
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from expertd.api import metrics
from expertd.api.http.transport import CLIENT_LEFT
from expertd.runtime import logs

log = logging.getLogger("expertd.api")
_HEADER = b"x-request-id"


@dataclass
class Record:
    id: str
    started: float = field(default_factory=time.perf_counter)
    status: int = CLIENT_LEFT
    failure: int | None = None  # the status that a stream would have had, had it failed before it began
    fields: dict[str, object] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)  # the body's unknown fields, percent-encoded


current: ContextVar[Record] = ContextVar("record")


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
            if scope.get("method") == "POST":
                metrics.REQUESTS.labels(record.status).inc()
                seconds = round(time.perf_counter() - record.started, 3)
                fields = {"path": scope["path"], "status": record.status, "seconds": seconds, **record.fields}
                log.info("a request ended", extra={"fields": fields})
