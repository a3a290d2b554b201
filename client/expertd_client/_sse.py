"""Decodes server-sent events (SSE), with no I/O."""

import json
from collections import deque

import httpx

from expertd_client import _errors, _wire
from expertd_client._types import Completion


class SseDecoder:
    """Turns a stream's bytes, however they are cut, into its chunks."""

    def __init__(self, url: httpx.URL) -> None:
        self._url = url
        self._rest = b""
        self._done = False
        self._payloads: deque[bytes] = deque()

    def feed(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")  # httpx's lines would also end at U+2028
        self._payloads.extend(line[5:].strip() for line in lines if line.startswith(b"data:"))

    def take(self) -> Completion | None:
        """The next chunk, if it has arrived. An error event raises."""
        while self._payloads:
            payload = self._payloads.popleft()
            if payload == b"[DONE]":
                self._done = True
            elif "error" in (body := json.loads(payload)):
                raise _errors.from_body(body["error"])
            else:
                return _wire.completion(body)
        return None

    def end(self) -> None:
        """Call this after the last byte. It raises if the stream was truncated."""
        if not self._done:
            raise _errors.TransportError(f"the stream from {self._url} ended before the answer did")
