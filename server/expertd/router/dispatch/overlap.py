"""Runs a step as two micro-batches, so that the router computes one while the workers compute the other."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence

from expertd.models.moe import Deferred, Experts, Forward, Pending, added
from expertd.router.cluster.member import Member
from expertd.router.cluster.membership import Membership
from expertd.router.cluster.table import RoutingTable
from expertd_kernels import Array, Kernels

_FEWEST_TOKENS = 8
_KEPT_TIMINGS, _STEPS_A_RETRY = 2, 64


def overlapped(kernels: Kernels, experts: Experts, passes: Sequence[Callable[[Experts], Forward]]) -> Array:
    """The passes take turns, so each finds the state that the one before left in the same layer."""
    with contextlib.closing(_OneOpenCall(kernels, experts)) as shared:
        running, hidden = deque(start(shared) for start in passes), []
        while running:
            try:
                next(forward := running.popleft())
                running.append(forward)
            except StopIteration as end:
                hidden.append(end.value)
    return kernels.concatenate(hidden)


class _OneOpenCall:
    """A link carries one call at a time, so each `submit` first collects the call before it."""

    def __init__(self, kernels: Kernels, experts: Experts) -> None:
        self._kernels, self._experts = kernels, experts
        self._open: Pending | None = None
        self._results: deque[Array] = deque()

    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> Pending:
        self._collect()
        self._open = self._experts.submit(layer, x, ids, weights)
        return Deferred(self._oldest_result)

    def close(self) -> None:
        """After a failure, no link may be left in the middle of a call."""
        with contextlib.suppress(Exception):
            self._collect()

    def _collect(self) -> None:
        pending, self._open = self._open, None
        if pending:
            self._results.append(pending.result())

    def _oldest_result(self, into: Array | None, scale: float) -> Array:
        if not self._results:
            self._collect()
        return added(self._kernels, self._results.popleft(), into, scale)


class _Trials:
    """The latest times for a token in one kind of step, each way."""

    def __init__(self) -> None:
        self.steps = 0
        self.seconds = {way: deque[float](maxlen=_KEPT_TIMINGS) for way in (True, False)}

    def next_overlaps(self) -> bool:
        counts = {way: len(seconds) for way, seconds in self.seconds.items()}
        if min(counts.values()) < _KEPT_TIMINGS:
            return counts[True] <= counts[False]
        is_faster = min(self.seconds[True]) < min(self.seconds[False])
        return is_faster if self.steps % _STEPS_A_RETRY else not is_faster


def _may_gain(table: RoutingTable, is_prefill: bool) -> bool:
    """Each half of a prefill would read nearly every offloaded expert, so that is not even tried."""
    if all(member.competes for member in table.members):
        return False
    return not is_prefill or all(table.placed.sum(1) <= [member.stats.capacity for member in table.members])


class OverlapChooser:
    """Each micro-batch reads the weights again, which may cost more than it saves. So both ways are timed."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._members: tuple[Member, ...] = ()
        self._trials = defaultdict[Hashable, _Trials](_Trials)

    @contextlib.contextmanager
    def step(self, tokens: int, sequences: int) -> Iterator[bool]:
        """Says whether the step in the block is to overlap."""
        table, is_prefill = self._membership.current_table, tokens > 2 * sequences
        if tokens < _FEWEST_TOKENS or not table or not _may_gain(table, is_prefill):
            yield False
            return
        if table.members != self._members:
            self._members = table.members
            self._trials.clear()
        trials = self._trials[tokens.bit_length(), is_prefill]
        overlaps, began = trials.next_overlaps(), time.perf_counter()
        yield overlaps
        trials.steps += 1
        trials.seconds[overlaps].append((time.perf_counter() - began) / tokens)
