"""Calls the HTTP app within this process, so that a gRPC call meets the same guards, routes and log."""

import asyncio
import json
import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from expertd.api.http import records
from expertd.api.http.errors import ApiError
from expertd.api.http.transport import PART_BYTES, Json

log = logging.getLogger("expertd.api")


class RouteCall:
    """One request, and after `run` its response. `on_taken` is called when the app has read the body."""

    def __init__(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: Iterable[memoryview] = (),
        on_taken: Callable[[], None] = lambda: None,
    ) -> None:
        self._unsent = deque(
            view[at : at + PART_BYTES] for view in body for at in range(0, len(view), PART_BYTES)
        )
        self._on_taken, self._taken = on_taken, False
        length = {"content-length": str(sum(map(len, self._unsent)))}
        self._scope: Scope = {
            "type": "http",
            "http_version": "2",
            "method": method,
            "path": path,
            "query_string": b"",
            "headers": [
                (k.lower().encode(), v.encode(errors="replace")) for k, v in {**headers, **length}.items()
            ],
        }
        self.status = 500
        self.headers = Headers()
        self.parts: list[bytes] = []

    async def run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self._receive, self._send)
        except Exception:  # the app has answered 500, and leaves the report to its server
            log.exception("a gRPC call failed")
            self.status = 500
        finally:
            self._unsent.clear()

    def json(self) -> Json:
        content: Json = json.loads(b"".join(self.parts))
        return content

    async def _receive(self) -> Message:
        if self._taken:
            await asyncio.Event().wait()  # when a client leaves, gRPC cancels the call's task
        await asyncio.sleep(0)  # other requests get their turns during a large body
        part = bytes(self._unsent.popleft()) if self._unsent else b""
        if not self._unsent:
            self._taken = True
            self._on_taken()
        return {"type": "http.request", "body": part, "more_body": not self._taken}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self.headers = message["status"], Headers(raw=list(message["headers"]))
            records.current.get().fields["protocol"] = "grpc"
        else:
            self.parts.append(message.get("body", b""))


def refusing(error: ApiError) -> ASGIApp:
    """An app that answers with an error from before any route, and logs and counts it as a route's."""

    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        records.note_refusal(error)
        await error.response("/v2")(scope, receive, send)

    return records.Recorder(refuse)
