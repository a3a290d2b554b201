"""The latest output items of /v1/responses, which a client may name by id and not send back."""

import threading
from collections import OrderedDict

from expertd.api.http.transport import Json, encode


class RecentItems:
    """Lives in one front end's memory, and drops the least recently used. Ids cannot be guessed."""

    def __init__(self, capacity: int = 64 << 20) -> None:
        self._room = capacity
        self._items = OrderedDict[str, bytes]()
        self._lock = threading.Lock()

    def add(self, item: Json) -> None:
        content = encode(item)
        with self._lock:
            self._items[item["id"]] = content
            self._room -= len(content)
            while self._room < 0:
                self._room += len(self._items.popitem(last=False)[1])

    def get(self, id: str) -> bytes | None:
        with self._lock:
            if id in self._items:
                self._items.move_to_end(id)
            return self._items.get(id)
