"""One client's connection: limits on its headers, its silence, and output that it does not read."""

import asyncio
import contextlib
import fcntl
import sys
import termios
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from expertd.api.http import records
from expertd.api.http.errors import ApiError
from expertd.api.http.transport import encode

MAX_HEAD = 32 << 10
HEAD_SECONDS = 10  # from connecting until the first request's headers are complete
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection
UNREAD_SECONDS = 60


class ClientSocket(H11Protocol):
    """httptools is not used, since it drops the body of a request that offers an upgrade, as Java's does."""

    _unsent, _last_progress = 0, 0.0
    _head_deadline = 0.0

    def __init__(
        self, *arguments: Any, on_connect: Callable[[], None] = lambda: None, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._on_connect = on_connect

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.idle_since = time.monotonic()
        self._head_deadline = self.idle_since + HEAD_SECONDS
        self._on_connect()

    @property
    def idle(self) -> bool:
        """Whether it has no request in progress, and nothing left to send."""
        answered = not self.cycle or self.cycle.response_complete
        return answered and not self.transport.is_closing() and not self.transport.get_write_buffer_size()

    def data_received(self, data: bytes) -> None:
        """h11 limits only a head that is incomplete, so it gets no more at first than a head may have."""
        if self.conn.their_state is h11.IDLE:
            room = max(MAX_HEAD + 1 - len(self.conn.trailing_data[0]), 1)
            super().data_received(data[:room])
            data = data[room:]
        if data and not self.transport.is_closing():
            super().data_received(data)

    def on_response_complete(self) -> None:
        self.cycle.body = bytearray()  # of a refused request
        self.idle_since = time.monotonic()
        self._head_deadline = self.idle_since + KEEP_ALIVE_SECONDS + HEAD_SECONDS
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this while it handles h11's error, whatever status that suggests."""
        error = ApiError(400, "The request is not valid HTTP/1.1.")
        if getattr(sys.exception(), "error_status_hint", None) == 431:
            error = ApiError(431, f"The request's headers are larger than {MAX_HEAD >> 10} KiB.")
        if self.conn.our_state is h11.IDLE:
            records.log_request({"status": error.status, **records.refusal(error)})
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = encode(error.body)
            self.transport.write(
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n".encode()
                + body
            )
        self.transport.close()

    def resume_writing(self) -> None:
        self._unsent = 0  # the buffer may fill to the same size again before the next look
        super().resume_writing()

    def enforce_deadlines(self, now: float) -> None:
        unsent = self._unsent_bytes()
        if not unsent or unsent != self._unsent:
            self._unsent, self._last_progress = unsent, now
        if now - self._last_progress > UNREAD_SECONDS or (self.idle and now > self._head_deadline):
            self.transport.abort()

    def _unsent_bytes(self) -> int:
        """The kernel's count shows a slow reader's progress megabytes before the transport's does."""
        if unsent := self.transport.get_write_buffer_size():
            with contextlib.suppress(OSError):
                count = fcntl.ioctl(self.transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
                unsent += int.from_bytes(count, sys.byteorder)
        return unsent
