"""A worker's side of the exchange that `steps` describes."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from expertd.links.process_groups import NcclPair
from expertd.links.steps import OwnerMasks, StepExecutor, StepMemory, StepOrder
from expertd_kernels import Array, ExpertTable, Format, Host, Owners
from expertd_kernels.on_device import DeviceKernels, Graph, RowFrame

log = logging.getLogger("expertd.worker")


@dataclass
class _Shape:
    """What is kept for steps of one size."""

    memory: StepMemory
    graph: Graph | None = None
    has_run: bool = False  # eagerly, which loads the kernels
    was_captured: bool = False  # with or without success


class StepServer:
    def __init__(
        self,
        pair: NcclPair,
        executor: StepExecutor,
        formats: Sequence[Format],
        is_only_link: Callable[[], bool],
    ) -> None:
        self._pair, self._executor, self._is_only_link = pair, executor, is_only_link
        self._kernels = cast(DeviceKernels, executor.kernels)
        self._masks = OwnerMasks(self._kernels, executor.shapes)
        self._formats = formats
        self._shapes: dict[tuple[int, int], _Shape] = {}
        self._trial_computes = False

    def serve(self, order: StepOrder, owned: Host) -> None:
        """The device is ours for the whole step, unless two routers could each hold what the other needs."""
        shape, is_shared = self._shape_for(order), not self._is_only_link()
        self._masks.update(owned, order.rows)
        with contextlib.nullcontext() if is_shared else self._executor.holding(owned) as tables:
            if order.trial and order.replay:
                self._trial_computes = tables is not None
            if tables is not None and (self._trial_computes or not order.trial):
                self._on_device(order, shape, tables)
                return
        # An offloaded expert may run on the CPU in one trial and on the GPU in the next, so none runs.
        self._through_host(
            order._replace(rows=0) if order.trial else order, shape.memory, is_shared=is_shared
        )

    def close(self) -> None:
        for shape in self._shapes.values():
            if shape.graph:
                shape.graph.close()

    def _shape_for(self, order: StepOrder) -> _Shape:
        key = order.size, order.top_k
        if key not in self._shapes:
            self._shapes[key] = _Shape(StepMemory(self._kernels, self._executor.shapes, *key))
            self._wait(self._shapes[key].memory)  # a frame may arrive on another stream than clears it
        return self._shapes[key]

    def _on_device(self, order: StepOrder, shape: _Shape, tables: Sequence[ExpertTable]) -> None:
        if order.replay and shape.has_run and not shape.was_captured:
            shape.was_captured, shape.graph = True, self._capture(order.size, shape.memory, tables)
        if order.replay and shape.graph:
            shape.graph.replay()
        else:
            self._launch(order.size, shape.memory, tables)
            shape.has_run = True
        self._wait(shape.memory)

    def _wait(self, memory: StepMemory) -> None:
        self._kernels.download(memory.sums(0, 1)[0, :, :1])

    def _capture(self, size: int, memory: StepMemory, tables: Sequence[ExpertTable]) -> Graph | None:
        if not (graph := self._kernels.new_graph()):
            return None
        try:
            with graph.capturing():
                self._launch(size, memory, tables)
        except RuntimeError as error:
            graph.close()
            log.warning("the graph for %d rows falls back to eager: %s", size, error)
            return None
        return graph

    def _launch(self, size: int, memory: StepMemory, tables: Sequence[ExpertTable]) -> None:
        kernels = self._kernels
        for layer, (table, mask) in enumerate(zip(tables, self._masks.of_layer, strict=True)):
            frame, sums = memory.frame(layer, size, self._formats[layer]), memory.sums(layer, size)[0]
            self._receive(frame)
            outputs = kernels.owned_experts(frame.x, frame.ids, mask, table)
            sums[:] = kernels.sum_experts(outputs, frame.weights, None)
            self._send(sums)

    def _through_host(self, order: StepOrder, memory: StepMemory, *, is_shared: bool) -> None:
        """The host waits for each layer's ids, so that the expert cache can fetch what is missing."""
        kernels, size = self._kernels, order.size
        is_real = (torch.arange(size, device=self._pair.device) < order.rows)[:, None]
        for layer, mask in enumerate(self._masks.of_layer):
            frame, sums = memory.frame(layer, size, self._formats[layer]), memory.sums(layer, size)[0]
            with self._pair.aside() if is_shared else contextlib.nullcontext():
                self._receive(frame)
                if is_shared:  # the other router's calls must not queue behind the wait for this one
                    kernels.download(frame.ids)
            ids, owned = cast(torch.Tensor, frame.ids), cast(torch.Tensor, mask.owned)
            is_ours = is_real & (owned[ids.clamp(0, len(owned) - 1)] > 0)
            owners = Owners(np.zeros(len(owned), np.int32))
            (share,), slots = kernels.split(frame.x, ids.masked_fill(~is_ours, -1), owners, 1)
            parts = [self._executor.compute(layer, share)] if order.rows else []
            sums[:] = kernels.combine(parts, slots, frame.weights, sums.shape[1])
            self._send(sums)

    def _receive(self, frame: RowFrame) -> None:
        self._pair.finish([self._pair.receive(cast(torch.Tensor, frame.whole))])

    def _send(self, sums: Array) -> None:
        self._pair.finish([self._pair.send(cast(torch.Tensor, sums))])
