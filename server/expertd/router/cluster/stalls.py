"""Finds out whether a router's work has stalled, and whose fault that is.

A router cannot see who is at fault: between GPUs, every process of a stalled step waits for its device. So
it cuts the links that it waits on. A sound worker then joins again, and whichever process stays stuck exits.
"""

import threading
from collections.abc import Callable, Hashable

from expertd.router.cluster.member import Member
from expertd.router.cluster.membership import Membership
from expertd.runtime import watchdog
from expertd.runtime.watchdog import Activity, Look


class Stalls:
    def __init__(self, membership: Membership, timeout: float, *, on_host: bool) -> None:
        """`on_host` says whether the router's kernels run on the CPU."""
        self._membership, self._timeout, self._on_host = membership, timeout, on_host

    def watch_steps(self, turn: Callable[[], int | None]) -> None:
        """Call it from the thread that runs them. `turn` rises with each, and is None without work."""
        thread, last = threading.current_thread(), dict[Hashable, Activity]()

        def look() -> Look:
            if (now := turn()) is None:
                last.clear()
                return {}
            own = watchdog.activity_of(thread, (now, self._membership.calls), on_host=self._on_host)
            if last.get(thread, own).marks != own.marks:
                last.clear()
            # A worker that has been cut off keeps its entry, since its going is no progress.
            last[thread] = own
            last.update((one, one.control.activity()) for one in self._awaited())
            return dict(last)

        watchdog.watch("the router's step", self._timeout, look, lambda: self._cut(self._awaited()))

    def watch_gate(self, turn: Callable[[], int | None]) -> None:
        """Single layers have their gates on a thread of their own."""

        def look() -> Look:
            now = turn()
            threads = [] if now is None else [one for one in threading.enumerate() if one.name == "gate_0"]
            return {one: watchdog.activity_of(one, now, on_host=self._on_host) for one in threads}

        watchdog.watch("a layer's gate", self._timeout, look, lambda: bool(self._awaited()))

    def watch_probes(self) -> None:
        """A link's speed is probed outside any step, and placement waits for that."""

        def probed() -> list[Member]:
            return [member for member in self._membership.present() if member.probed]

        def look() -> Look:
            return {member: member.control.activity() for member in probed()}

        watchdog.watch("a link's probe", self._timeout, look, lambda: self._cut(probed()))

    def _awaited(self) -> list[Member]:
        return [member for member in self._membership.present() if member.awaited and not member.store.reason]

    def _cut(self, members: list[Member]) -> bool:
        """Each on a new thread, since the stalled one may hold a lock that closing needs."""
        remote = [member for member in members if member.link.kind != "local"]
        reason = f"a call to it made no progress for {self._timeout:g} s"
        for member in remote:
            threading.Thread(target=member.store.close, args=(reason,), name="cut", daemon=True).start()
        return bool(remote)
