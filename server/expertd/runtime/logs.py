"""Logs as text or as JSON lines. What a record is given as `extra={"fields": ...}` goes into either."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

REQUESTS = "expertd.requests"  # the logger with one line for each request
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def set_up(level: str, format: str) -> None:
    handler = logging.StreamHandler()
    text = _Text("%(asctime)s %(levelname)s %(name)s: %(message)s", "%H:%M:%S")
    handler.setFormatter(_Json() if format == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("expertd").setLevel(level.upper())
    # Those lines rank between info and warning: `serve` shows them by default, and only `error` hides them.
    logging.getLogger(REQUESTS).setLevel(logging.ERROR if level == "error" else logging.INFO)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    fields = {"request_id": request_id.get(), **getattr(record, "fields", {})}
    return {name: value for name, value in fields.items() if value not in (None, "")}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return super().formatMessage(record) + "".join(f" {k}={v}" for k, v in _fields(record).items())


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)
