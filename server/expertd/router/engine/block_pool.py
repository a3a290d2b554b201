"""Accounts for the blocks of the KV cache, and keeps full ones for later requests to share."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is in use, idle (cached, with no user), free, or fresh (never written, so it costs nothing).

    Once more than `idle_limit` are idle, those are reused before fresh ones. So the memory committed
    follows the peak in use, and does not creep up to the whole budget.
    """

    def __init__(self, count: int, idle_limit: int) -> None:
        self.count, self._idle_limit = count, idle_limit
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._free: list[int] = []
        self._first_fresh = 0
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    def cached(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest prefix of these keys."""
        blocks = []
        for key in keys:
            if key not in self._by_key:
                break
            blocks.append(self._by_key[key])
        return blocks

    def take(self, shared: list[int], more: int) -> list[int] | None:
        """The `shared` blocks and `more` empty ones, or None if there are too few."""
        if self.used + sum(block in self._idle for block in shared) + more > self.count:
            return None
        for block in shared:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
        empty = [self._empty() for _ in range(more)]
        self._users |= dict.fromkeys(empty, 1)
        return shared + empty

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full block to later requests. `key` covers its tokens and all before them."""
        if key not in self._by_key:
            self._by_key[key], self._key_of[block] = block, key

    def withdraw(self, blocks: list[int]) -> None:
        """Stops offering blocks that are in use."""
        for block in blocks:
            if key := self._key_of.pop(block, None):
                del self._by_key[key]

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a sequence's end is evicted before its start
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._free.append(block)

    def _empty(self) -> int:
        if self._free:
            return self._free.pop()
        if self._first_fresh < self.count and len(self._idle) <= self._idle_limit:
            self._first_fresh += 1
            return self._first_fresh - 1
        block, _ = self._idle.popitem(last=False)
        del self._by_key[self._key_of.pop(block)]
        return block
