"""A decode step's calls to the experts, where the host has to deal each layer's pairs out."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import cast

from expertd.links.steps import StepMemory, StepOrder
from expertd.models.moe import Deferred, Experts, Pending
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd_kernels import Array, Format
from expertd_kernels.on_device import DeviceKernels, Graph, RowFrame


class HostCalls:
    """For offloaded experts, and workers on other links than nccl. A graph is cut at each call.

    Its pieces know only the memory that the rows pass through, so they outlast any change of the workers.
    """

    def __init__(self, dispatcher: Dispatcher, size: int, top_k: int) -> None:
        self._kernels = cast(DeviceKernels, dispatcher.kernels)
        self._memory = StepMemory(self._kernels, dispatcher.shapes, size, top_k)
        self._graph: Graph | None = None
        self._order = StepOrder(0, 0, top_k, replay=False)
        self.through: Experts = dispatcher  # each step sets its own

    @contextlib.contextmanager
    def running(self, order: StepOrder) -> Iterator[None]:
        self._order = order
        yield

    @contextlib.contextmanager
    def capturing(self, graph: Graph) -> Iterator[None]:
        self._graph = graph
        try:
            yield
        finally:
            self._graph = None

    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> Pending:
        frame = self._memory.frame(layer, len(x), Format.FLOAT32)
        self._kernels.pack(x, ids, weights, frame)
        return Deferred(partial(self._collect, layer, frame))

    def _collect(self, layer: int, frame: RowFrame, into: Array | None, scale: float) -> Array:
        sums = self._memory.sums(layer, len(frame.x))
        call = partial(self._call, layer, frame, sums[0])
        if self._graph:
            self._graph.call_host(call)
        else:
            call()
        return self._kernels.sum_experts(None, frame.weights, sums, into, scale)

    def _call(self, layer: int, frame: RowFrame, y: Array) -> None:
        if self._order.trial or not self._order.rows:
            # An offloaded expert may run on the CPU in one trial and on the GPU in the next, so none runs.
            y[:] = (frame.x.sum(1) * 0.01 + (frame.weights * frame.ids).sum(1) * 0.001)[:, None].clip(-1, 1)
            return
        rows = slice(self._order.rows)
        y[rows] = self.through.submit(layer, frame.x[rows], frame.ids[rows], frame.weights[rows]).result()
