"""Accounts for the blocks of the KV cache, and keeps full ones for later requests to share."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is in use, idle (cached, with no user), free, or fresh (never written, so it costs nothing).

    Once more than `idle_limit` are idle, those are reused before fresh ones. So the memory committed
    follows the peak in use, and does not creep up to the whole budget.
    """

    def __init__(self, count: int, idle_limit: int | None = None) -> None:
        self.count, self._idle_limit = count, count if idle_limit is None else idle_limit
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # in the order of their eviction
        self._free: list[int] = []
        self._first_fresh = 0
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.count - len(self._users)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    def prefix_length(self, keys: Iterable[bytes]) -> int:
        """How many of the first keys are cached."""
        return sum(1 for _ in itertools.takewhile(self._by_key.__contains__, keys))

    def share(self, keys: Iterable[bytes]) -> list[int]:
        """Takes the blocks of cached keys."""
        blocks = [self._by_key[key] for key in keys]
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
        return blocks

    def take(self, count: int) -> list[int]:
        """Empty blocks, of which so many must be available."""
        blocks = [self._empty() for _ in range(count)]
        self._users |= dict.fromkeys(blocks, 1)
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full block to later requests. `key` covers its tokens and all before them."""
        if self._by_key.get(key) in self._idle:  # it would be evicted sooner than this one
            self.withdraw([key])
        if key not in self._by_key:
            self._by_key[key], self._key_of[block] = block, key

    def refresh(self, keys: Iterable[bytes]) -> None:
        """Makes any idle blocks with these keys the last to be evicted."""
        for key in keys:
            if (block := self._by_key.get(key, -1)) in self._idle:
                self._idle.move_to_end(block)

    def withdraw(self, keys: Iterable[bytes]) -> None:
        """Stops offering any blocks with these keys."""
        for key in filter(self._by_key.__contains__, keys):
            block = self._by_key.pop(key)
            del self._key_of[block]
            if block in self._idle:
                del self._idle[block]
                self._free.append(block)

    def release(self, blocks: list[int], *, evict_first: bool = False) -> None:
        for block in reversed(blocks):  # a sequence's end is evicted before its start
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if block in self._key_of:
                    self._idle[block] = None
                    self._idle.move_to_end(block, last=not evict_first)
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
