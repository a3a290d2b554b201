"""Tells a thread that is stalled from one that is slow, and ends a process that has one."""

import contextlib
import faulthandler
import gc
import logging
import math
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple, NoReturn, Protocol

log = logging.getLogger("expertd")
_MIN_LOOKS, _MAX_INTERVAL_SECONDS = 10, 1.0
# After the timeout. A thread that only waited for a peer comes loose in this time, once their link is cut.
_GRACE_LOOKS = 5
_LOGGING_SECONDS = 5.0


class Activity(NamedTuple):
    """What a thread has done so far. worker.proto has a message with the same fields, and explains them."""

    marks: int
    user_ticks: int = 0
    system_ticks: int = 0


# The activity of the threads on which some work depends, by any key. It is empty while there is no work.
Look = Mapping[Hashable, Activity]


class PlainLock(Protocol):
    def acquire(self, blocking: bool, /) -> bool: ...

    def release(self) -> None: ...


class WatchedLock:
    """A lock that tells who holds it and who waits for it."""

    def __init__(self, lock: PlainLock | None = None) -> None:
        self.waiting: set[threading.Thread] = set()
        self._holder: threading.Thread | None = None
        self._turns = 0
        self._lock: PlainLock = lock or threading.Lock()

    @property
    def holder(self) -> threading.Thread | None:
        return self._holder

    @property
    def turns(self) -> int:
        return self._turns

    def acquire(self, *, blocking: bool = True) -> bool:
        thread = threading.current_thread()
        if not self._lock.acquire(False):
            if not blocking:
                return False
            self.waiting.add(thread)
            try:
                self._lock.acquire(True)
            finally:
                self.waiting.remove(thread)
        self._holder = thread
        self._turns += 1
        return True

    def release(self, *_: object) -> None:
        self._holder = None
        self._lock.release()

    __enter__, __exit__ = acquire, release

    def give_way(self) -> None:
        """Between two turns of one thread, which would otherwise get the lock before a waiter has woken."""
        while self.waiting and not self.holder:
            time.sleep(0)


def activity_of(thread: threading.Thread, counters: Hashable, *, on_host: bool) -> Activity:
    """Processor time counts only for kernels that run `on_host`, since a wait for a GPU spins."""
    stack = [
        (frame.f_globals.get("__name__", ""), frame.f_code.co_name, frame.f_lasti)
        for frame, _ in _stack_of(thread)
    ]
    modules = {module for module, _, _ in stack}
    if "subprocess" in modules:  # It waits for a compiler.
        return moving()
    faults, user, system, reads = ("", ""), 0, 0, ""
    with contextlib.suppress(OSError, IndexError):  # The thread may have ended.
        task = Path(f"/proc/self/task/{thread.native_id}")
        stat = (task / "stat").read_text().rpartition(") ")[2].split()
        faults, user, system = (stat[7], stat[9]), int(stat[11]), int(stat[12])
        reads = (task / "io").read_text()
    marks = hash((thread.ident, counters, *stack, faults, reads))
    return (
        Activity(marks, user, system) if on_host or "triton.compiler.compiler" in modules else Activity(marks)
    )


def moving() -> Activity:
    """Stands for a thread that cannot be judged. No two are equal."""
    return Activity(time.monotonic_ns())


def has_progressed(looks: Sequence[Look]) -> bool:
    """A kernel that waits for a frozen helper thread yields in a loop, which is mostly system time."""
    first, last = looks[0], looks[-1]
    marks = {frozenset((key, one.marks) for key, one in look.items()) for look in looks}
    return len(marks) > 1 or any(
        last[key].user_ticks - then.user_ticks > 2 * (last[key].system_ticks - then.system_ticks)
        for key, then in first.items()
    )


class Watch:
    """Follows one kind of work. It counts looks and not seconds, since the whole process may be paused."""

    def __init__(
        self, what: str, timeout: float, look: Callable[[], Look], blame_peers: Callable[[], bool] = bool
    ) -> None:
        """`blame_peers` is called in a stall. It says whether the work may wait for another process."""
        self.what, self.timeout = what, timeout
        self.interval = min(timeout / _MIN_LOOKS, _MAX_INTERVAL_SECONDS)
        self._look, self._blame_peers = look, blame_peers
        self._looks: deque[Look] = deque(maxlen=math.ceil(timeout / self.interval) + 1)
        self._overdue = 0

    def is_stuck(self) -> bool:
        """Takes a look. Call it once in each `interval`."""
        self._looks.append(look := self._look())
        stalled = look and len(self._looks) == self._looks.maxlen and not has_progressed(self._looks)
        self._overdue = self._overdue + 1 if stalled and not self._blame_peers() else 0
        return self._overdue > _GRACE_LOOKS


def watch(
    what: str, timeout: float, look: Callable[[], Look], blame_peers: Callable[[], bool] = bool
) -> None:
    """Keeps a `Watch` for the life of the process, unless `timeout` is 0.

    A thread that freezes with the interpreter's lock stops this one too, but also the process's heartbeats.
    """

    def run(watch: Watch) -> NoReturn:
        while True:
            time.sleep(watch.interval)
            try:
                if watch.is_stuck():
                    _give_up(watch)
            except Exception:
                log.exception("the watchdog could not look at %s", what)

    if 0 < timeout < math.inf:
        arguments = (Watch(what, timeout, look, blame_peers),)
        threading.Thread(target=run, args=arguments, name="watchdog", daemon=True).start()


def _give_up(watch: Watch) -> NoReturn:
    # The stalled thread may hold a lock that logging needs. This timer needs none, and ends the process too.
    faulthandler.dump_traceback_later(_LOGGING_SECONDS, exit=True)
    stacks = "".join(
        f"\nThread {thread.name}:\n"
        + "".join(traceback.StackSummary.extract(_stack_of(thread)[::-1]).format())
        for thread in threading.enumerate()
    )
    message = "%s has made no progress for %g s (--stall-timeout), so the process exits%s"
    log.error(message, watch.what, watch.timeout, stacks.rstrip())
    os._exit(1)


_listing_frames = threading.Lock()


def _stack_of(thread: threading.Thread) -> list[tuple[FrameType, int]]:
    """Innermost first. In early releases of Python 3.11, a collection within `_current_frames` deadlocks."""
    with _listing_frames:
        collecting = gc.isenabled()
        gc.disable()
        frame = sys._current_frames().get(thread.ident or 0)  # noqa: SLF001 (it is documented)
        if collecting:
            gc.enable()
    return list(traceback.walk_stack(frame)) if frame else []
