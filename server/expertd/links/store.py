"""The key-value store through which the two ends of a link find each other."""

import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue

from expertd.links.base import LinkError

# Long enough for a worker to import torch from a cold disk.
RENDEZVOUS_TIMEOUT = 120.0


class RendezvousStore:
    """It stays open for the life of its link, so closing it is how either end stops the other."""

    def __init__(self) -> None:
        self.reason: str | None = None  # why it closed
        self._outgoing: SimpleQueue[tuple[str, bytes] | None] = SimpleQueue()
        self._received: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._callbacks: list[Callable[[], None]] = []

    def put(self, key: str, value: bytes) -> None:
        self._outgoing.put((key, value))

    def get(self, key: str) -> bytes:
        """Waits for what the other end has put under `key`."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._received or self.reason, RENDEZVOUS_TIMEOUT)
            if key not in self._received:
                raise LinkError(self.reason or f"the other end sent no {key} in {RENDEZVOUS_TIMEOUT:.0f} s")
            return self._received[key]

    def has(self, key: str) -> bool:
        """Keys arrive in the order that they were put."""
        return key in self._received

    def take(self, key: str) -> bool:
        """Whether that key has been set since this was last asked."""
        return self._received.pop(key, None) is not None

    def outgoing(self) -> Iterator[tuple[str, bytes]]:
        """What must be delivered to the other end, until this one closes."""
        return iter(self._outgoing.get, None)

    def deliver(self, key: str, value: bytes) -> None:
        with self._changed:
            self._received[key] = value
            self._changed.notify_all()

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
