"""Named values passed both ways over the `OpenLink` call, while the two ends make a link."""

import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue

import grpc

from expertd import rpc
from expertd.links.base import LinkError
from expertd_protos.worker_pb2 import Letter

# Long enough for a worker to import torch from a cold disk.
MEETING_SECONDS = 120.0


class Mailbox:
    """It stays open for the life of its link, so closing it is how either end stops the other."""

    def __init__(self) -> None:
        self.reason: str | None = None  # why it closed
        self._outgoing: SimpleQueue[Letter | None] = SimpleQueue()
        self._received: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._callbacks: list[Callable[[], None]] = []

    def put(self, key: str, value: bytes) -> None:
        self._outgoing.put(Letter(key=key, value=value))

    def get(self, key: str) -> bytes:
        """Waits for what the other end has put under `key`."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._received or self.reason, MEETING_SECONDS)
            if key not in self._received:
                raise LinkError(self.reason or f"the other end sent no {key} in {MEETING_SECONDS:.0f} s")
            return self._received[key]

    def outgoing(self) -> Iterator[Letter]:
        return iter(self._outgoing.get, None)

    def receive(self, letters: Iterator[Letter]) -> None:
        """Takes in the other end's letters on a new thread, and closes when they end."""

        def run() -> None:
            try:
                for letter in letters:
                    with self._changed:
                        self._received[letter.key] = letter.value
                        self._changed.notify_all()
            except grpc.RpcError as error:
                self.close(rpc.reason(error))
            self.close("the other end closed the link")

        threading.Thread(target=run, name="mailbox", daemon=True).start()

    def on_close(self, callback: Callable[[], None]) -> None:
        with self._changed:
            if self.reason is None:
                self._callbacks.append(callback)
                return
        callback()

    def wait_closed(self, timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.reason is not None, timeout)

    def close(self, reason: str) -> None:
        """The first reason stands."""
        with self._changed:
            if self.reason is not None:
                return
            self.reason, callbacks, self._callbacks = reason, self._callbacks, []
            self._changed.notify_all()
        self._outgoing.put(None)
        for callback in callbacks:
            callback()
