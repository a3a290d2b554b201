"""The router's side of a decode step that never waits for the host. `links.steps` has the protocol."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Self, cast

import numpy as np

from expertd.links.base import LinkError
from expertd.links.local import LocalLink
from expertd.links.steps import OwnerMasks, StepExecutor, StepLink, StepMemory, StepOrder
from expertd.models.moe import Deferred, Pending
from expertd.router.cluster.member import Member
from expertd.router.cluster.table import RoutingTable
from expertd.router.dispatch.dispatcher import Dispatcher, loss_of
from expertd_kernels import Array, ExpertTable, Host
from expertd_kernels.on_device import DeviceKernels, Graph


class Exchange:
    """It serves one set of workers, however their experts are placed, and so do the graphs that use it.

    A lost worker stops nothing in mid-step, since the others wait for every layer's frame. Its sums are
    garbage, and the step raises WorkerLost at its end.
    """

    def __init__(self, dispatcher: Dispatcher, members: Sequence[Member], size: int, top_k: int) -> None:
        self._dispatcher, self._members = dispatcher, members
        self._kernels = cast(DeviceKernels, dispatcher.kernels)
        self._links = {one: one.link for one in members if isinstance(one.link, StepLink)}
        self._places = {member: place for place, member in enumerate(self._links)}  # among the sums
        self._masks = OwnerMasks(self._kernels, dispatcher.shapes)
        self._memory = StepMemory(self._kernels, dispatcher.shapes, size, top_k, len(self._links))
        self._tables: Sequence[ExpertTable] = ()  # the local worker's
        self._table: RoutingTable | None = None
        self._owned: dict[Member, Host] = {}
        self._layers_posted = 0

    @classmethod
    def of(cls, dispatcher: Dispatcher, members: Sequence[Member], size: int, top_k: int) -> Self | None:
        """None unless the first is the router's own worker or a GPU, and all others are GPUs."""
        remote = members[1:] if isinstance(members[0].link, LocalLink) else members
        if all(isinstance(one.link, StepLink) and one.link.row_formats for one in remote):
            return cls(dispatcher, members, size, top_k)
        return None

    @property
    def is_loading(self) -> bool:
        """After `reserved` has given False: whether the router's own worker has room for what it lacks."""
        own = self._members[0]
        return bool(own.stats.capacity >= self._owned[own].sum())

    @contextlib.contextmanager
    def reserved(self, table: RoutingTable) -> Iterator[bool]:
        """Takes the workers for a step. It gives False if the router's own lacks some of its experts."""
        if table is not self._table:
            owners = np.concatenate([layer.table for layer in table.owners])
            self._table, self._owned = table, {one: owners == n for n, one in enumerate(self._members)}
        with contextlib.ExitStack() as stack:
            for member in self._members:
                member.awaited = True  # until the step has ended
                stack.enter_context(member.in_use)
            if isinstance(link := self._members[0].link, LocalLink):
                holding = cast(StepExecutor, link.executor).holding(self._owned[self._members[0]])
                tables = stack.enter_context(holding)
                self._tables = tables or ()
            if self._tables or len(self._links) == len(self._members):
                yield True
                return
        yield False

    @contextlib.contextmanager
    def running(self, order: StepOrder) -> Iterator[None]:
        """The block launches the step and waits for the device."""
        self._raise_loss()
        if self._tables:
            self._masks.update(self._owned[self._members[0]], order.rows)
        self._each_link(lambda member, link: link.order(order, self._owned[member]))
        began, layers = time.perf_counter(), len(self._dispatcher.shapes)
        self._layers_posted = 0
        try:
            yield
        except Exception:
            self._abandon(order)
            raise
        self._raise_loss()
        for member in self._members:
            member.count_round_trip(time.perf_counter() - began, layers)

    @contextlib.contextmanager
    def capturing(self, graph: Graph) -> Iterator[None]:
        """A capture can end only when every transfer has been joined, even a lost worker's."""
        try:
            yield
        finally:
            for link in self._links.values():
                with contextlib.suppress(LinkError):
                    link.join()

    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> Pending:
        sums = None
        if self._links:
            frame = self._memory.frame(layer, len(x), next(iter(self._links.values())).row_formats[layer])
            self._kernels.pack(x, ids, weights, frame)
            sums = self._post(frame.whole, self._memory.sums(layer, len(x)))
        return Deferred(partial(self._collect, layer, x, ids, weights, sums))

    def _post(self, frame: Array, sums: Array) -> Array:
        self._each_link(lambda member, link: link.post_frame(frame, sums[self._places[member]]))
        self._layers_posted += 1
        return sums

    def _collect(
        self,
        layer: int,
        x: Array,
        ids: Array,
        weights: Array,
        sums: Array | None,
        into: Array | None,
        scale: float,
    ) -> Array:
        outputs = None
        if self._tables:  # while the others compute
            outputs = self._kernels.owned_experts(x, ids, self._masks.of_layer[layer], self._tables[layer])
        self._each_link(lambda _, link: link.join())
        return self._kernels.sum_experts(outputs, weights, sums, into, scale)

    def _abandon(self, order: StepOrder) -> None:
        """The workers wait for the rest of a step that the router has failed in."""
        if order.replay:  # how much of a graph has been launched is not known
            for member in self._links:
                self._dispatcher.membership.drop(member, "the router failed in mid-step")
            return
        self._each_link(lambda _, link: link.join())
        for link in list(self._links.values())[:1]:
            for layer in range(self._layers_posted, len(link.row_formats)):
                frame = self._memory.frame(layer, order.size, link.row_formats[layer])
                self._post(frame.whole, self._memory.sums(layer, order.size))
                self._each_link(lambda _, link: link.join())

    def _each_link(self, call: Callable[[Member, StepLink], None]) -> None:
        for member, link in self._links.items():
            if not member.store.reason:
                try:
                    call(member, link)
                except LinkError as error:
                    self._dispatcher.membership.lose(member, error)

    def _raise_loss(self) -> None:
        """An aborted transfer leaves garbage, but only after its member's store has closed."""
        for member in self._members:
            if reason := member.store.reason:
                self._dispatcher.membership.lose(member, LinkError(reason))  # before the step runs again
                raise loss_of(member)
