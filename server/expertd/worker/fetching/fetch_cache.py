"""Decides which experts are on the disk of a worker that fetches them."""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from expertd.runtime.errors import ExpertdError
from expertd.runtime.sizes import format_size
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.expert_file import ExpertFile
from expertd.weights.experts import ExpertId, experts_in_wave
from expertd.weights.regions import Region
from expertd.worker.fetching.fetch_log import FetchLog
from expertd.worker.fetching.fetcher import Fetcher
from expertd.worker.fetching.supply import ExpertSupply
from expertd_kernels import Host

log = logging.getLogger("expertd.worker")
# Of the share. With the checksums and the file system's own blocks, that stays within 1.2 times.
_DEFAULT_LIMIT = 1.15
_SPARE_DISK = 256 << 20


class FetchCache(ExpertSupply):
    """Only experts that are being held can take it over its limit."""

    def __init__(self, file: ExpertFile, fetcher: Fetcher, limit: int | None = None) -> None:
        self._largest = max(map(file.room_of, file.sizes))
        if limit is not None and limit < self._largest:
            raise ExpertdError(
                f"--fetch-cache is {format_size(limit)}, but one expert takes {format_size(self._largest)}"
            )
        self.checkpoint, self.layers = FetchedCheckpoint(file, self), file.layers
        self._file, self._fetcher, self._given_limit, self._log = file, fetcher, limit, FetchLog()
        self._lock = threading.Lock()  # for what follows. It is never held during a fetch.
        self._stored = dict.fromkeys(file.recover())  # the least recently used first
        self._checked: set[ExpertId] = set()  # stored, and known to be sound
        self._held = Counter[ExpertId]()
        self._share = set(self._stored)  # the last run's stands until the first placement
        self.disk_bytes = self._share_bytes = self._room_of(self._stored)
        self._fetching = threading.Lock()
        self._trim()

    @property
    def progress(self) -> Hashable:
        return self.fetched_bytes, len(self._checked), self._fetcher.waits

    @property
    def share(self) -> Collection[ExpertId]:
        with self._lock:
            return frozenset(self._share)

    def assign(self, placed: Collection[ExpertId]) -> None:
        if not placed:  # A worker that drains or stands by is likely to get its last share again.
            return
        with self._lock:
            self._share, self._share_bytes = set(placed), self._room_of(placed)
            self._trim()

    def stock(self, keys: Iterable[ExpertId]) -> None:
        keys = list(keys)
        totals = itertools.accumulate(map(self._file.room_of, keys))
        limit = min(self._limits())
        fitting = [key for key, total in zip(keys, totals, strict=True) if total <= limit]
        wanted = [key for key in fitting if key not in self._checked]
        with self._lock:
            self._touch(fitting)  # so that those to come do not evict the others
        self._log.expect(sum(key not in self._stored for key in wanted))
        count = experts_in_wave(self._largest)
        for first in range(0, len(wanted), count):
            with self.holding(wanted[first : first + count]):
                time.sleep(0)  # so that a waiting call fetches next
        self._log.finish()

    @contextlib.contextmanager
    def holding(self, keys: Iterable[ExpertId], *, for_call: bool = False) -> Iterator[None]:
        if not (keys := list(keys)):
            yield
            return
        self._hold(keys, for_call)
        try:
            if not self._checked.issuperset(keys):
                with self._fetching:
                    self._fetch([key for key in keys if not self._check(key)])
                self._file.check_unchanged()
            yield
        finally:
            self._release(keys)

    def _limits(self) -> tuple[float, float]:
        """The bytes beyond which experts outside the share go, and those beyond which any do.

        A worker that has had no share keeps the few that it was timed on, since it will be timed again.
        """
        disk = self.disk_bytes + self._file.free_bytes() - _SPARE_DISK
        usual = self._given_limit or _DEFAULT_LIMIT * self._share_bytes or math.inf
        return usual, min(self._given_limit or math.inf, disk)

    def _hold(self, keys: Sequence[ExpertId], for_call: bool) -> None:
        with self._lock:
            if not self._held and self._file.has_changed():
                log.warning("%s was changed, so its experts will be checked again", self._file.path)
                self._file.accept_changes()
                self._checked.clear()
            self._held.update(keys)
            self._touch(keys)
            if for_call:
                inherited = set(keys) - self._share
                self._share |= inherited
                self._share_bytes += self._room_of(inherited)

    def _touch(self, keys: Iterable[ExpertId]) -> None:
        for key in keys:
            if key in self._stored:
                self._stored[key] = self._stored.pop(key)

    def _release(self, keys: Sequence[ExpertId]) -> None:
        with self._lock:
            self._held -= Counter(keys)
            self._trim()

    def _check(self, key: ExpertId) -> bool:
        """Whether it is there and sound. One that is damaged is discarded."""
        if key in self._stored and key not in self._checked:
            if self._file.is_sound(key):
                self._checked.add(key)
            else:
                log.warning("expert %d of layer %d is damaged on disk, and is fetched again", *key[::-1])
                with self._lock:
                    self._discard(key)
        return key in self._checked

    def _fetch(self, keys: Sequence[ExpertId]) -> None:
        with self._lock:
            self._trim(self._room_of(keys))
        self._log.resume()
        try:
            for key, offset, data, checksum in self._fetcher.pieces(keys):
                self._file.write(key, offset, data)
                self.fetched_bytes += len(data)
                if is_whole := offset + len(data) == self._file.sizes[key]:
                    self._file.commit(key, checksum)
                    self._admit(key)
                self._log.note(len(data), ends_expert=is_whole)
        finally:
            for key in set(keys) - self._checked:
                self._file.discard(key)

    def _admit(self, key: ExpertId) -> None:
        with self._lock:
            self._stored[key] = None
            self._checked.add(key)
            self.disk_bytes += self._file.room_of(key)

    def _trim(self, room: int = 0) -> None:
        """Leaves that much free. Experts outside the share go first, and then the least recently used."""
        usual, most = self._limits()
        if self.disk_bytes + room <= min(usual, most):
            return
        for key in sorted(self._stored, key=self._share.__contains__):
            limit = most if key in self._share else min(usual, most)
            if self.disk_bytes + room > limit and key not in self._held:
                self._discard(key)

    def _discard(self, key: ExpertId) -> None:
        del self._stored[key]
        self._checked.discard(key)
        self.disk_bytes -= self._file.room_of(key)
        self._file.discard(key)

    def _room_of(self, keys: Iterable[ExpertId]) -> int:
        return sum(map(self._file.room_of, keys))


class FetchedCheckpoint(Checkpoint):
    """`read` fetches what is absent. Whoever reads the file's descriptor must be holding those experts."""

    def __init__(self, file: ExpertFile, supply: ExpertSupply) -> None:
        self.path, self.shards, self._entries = file.path.parent, [file], {}
        self._file, self._supply = file, supply

    def read(self, region: Region, into: Host | None = None) -> Host:
        with self._supply.holding([self._file.expert_at(region.offset)]):
            return super().read(region, into)
