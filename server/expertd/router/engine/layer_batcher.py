"""Serves single layers. Requests are gated one by one, and only their rows share calls to the experts."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from expertd.layers.layer import LayerRequest, MoeLayer, Routed
from expertd.layers.loading import CALL_PAIRS
from expertd.runtime.errors import Unavailable, WorkerLost
from expertd.weights.experts import Experts
from expertd_kernels import Array, Host, Kernels

_MAX_REPEATS = 8
_MAX_GATED_VALUES = 1 << 26  # beyond which further requests wait for their gate


@dataclass(eq=False)
class _Job:
    layer: int
    routed: Routed
    wanted: Callable[[], bool]
    parts: list[Array] = field(default_factory=list)
    sent: int = 0  # rows
    losses: int = 0  # of a worker under it, seen only at the end of a call
    arrived: float = field(default_factory=time.monotonic)
    done: Future[None] = field(default_factory=Future)


class LayerBatcher:
    def __init__(self, kernels: Kernels, experts: Experts, wake: Callable[[], None]) -> None:
        self.calls = self.open = 0
        self._kernels, self._experts, self._wake = kernels, experts, wake
        self._gating = ThreadPoolExecutor(1, "gate")  # it runs while the workers compute
        self._queue: deque[_Job] = deque()
        self._changed, self._admitting = threading.Condition(), threading.Lock()
        self._held = 0

    @property
    def idle(self) -> bool:
        return not self._queue

    def infer(
        self, layer: MoeLayer, request: LayerRequest, wanted: Callable[[], bool] = lambda: True
    ) -> Host:
        """Any thread may call it. Raises BadRequest, or Unavailable."""
        if not request.x.size:
            return np.zeros(layer.output_shape(request.x), np.float32)
        size = 0
        with self._changed:
            self.open += 1
        try:
            with self._admitting:  # only its gate tells how much a request holds
                with self._changed:
                    self._changed.wait_for(lambda: self._held < _MAX_GATED_VALUES)
                routed = self._gating.submit(layer.gate, request).result()
                size = (
                    request.x.size
                    + routed.kept
                    + len(routed.x) * (layer.shape.hidden_size + layer.shape.output_size)
                )
                with self._changed:
                    self._held += size
            self._queue.append(job := _Job(layer.index, routed, wanted))
            self._wake()
            job.done.result()
            return self._gating.submit(self._finish, job).result()
        finally:
            with self._changed:
                self.open -= 1
                self._held -= size
                self._changed.notify_all()

    def step(self) -> None:
        """One call, for the layer of the oldest request."""
        pieces = self._take()
        try:
            results = self._call(pieces) if pieces else []
        except Exception as error:
            for job, _ in pieces:
                job.losses += 1
                if isinstance(error, WorkerLost) and job.losses <= _MAX_REPEATS:
                    self._queue.append(job)
                else:
                    job.done.set_exception(error)
            return
        for (job, rows), result in zip(pieces, results, strict=True):
            job.parts.append(result)
            job.sent = rows.stop
            if job.sent == len(job.routed.x):
                job.done.set_result(None)
            else:
                self._queue.append(job)  # so that a large request holds no other up

    def expire(self, arrived_by: float, reason: str) -> None:
        for job in [job for job in list(self._queue) if job.arrived <= arrived_by or not job.wanted()]:
            self._queue.remove(job)
            job.done.set_exception(Unavailable(reason))

    def _take(self) -> list[tuple[_Job, slice]]:
        pieces: list[tuple[_Job, slice]] = []
        room = CALL_PAIRS
        for job in list(self._queue):
            first, choices = (pieces[0][0] if pieces else job), job.routed.ids.shape[1]
            if not job.wanted():
                self._queue.remove(job)
                job.done.set_exception(Unavailable("its caller has left"))
            elif (job.layer, choices) == (first.layer, first.routed.ids.shape[1]) and room > 0:
                count = min(len(job.routed.x) - job.sent, max(room // choices, 1))
                self._queue.remove(job)
                pieces.append((job, slice(job.sent, job.sent + count)))
                room -= count * choices
        return pieces

    def _call(self, pieces: list[tuple[_Job, slice]]) -> list[Array]:
        parts = [(job.routed.x[rows], job.routed.ids[rows], job.routed.weights[rows]) for job, rows in pieces]
        x, ids, weights = map(self._kernels.concatenate, zip(*parts, strict=True))
        try:
            y = self._experts.submit(pieces[0][0].layer, x, ids, weights).result()
        finally:
            self._experts.confirm()
        self.calls += 1
        ends = np.cumsum([rows.stop - rows.start for _, rows in pieces]).tolist()
        return [y[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def _finish(self, job: _Job) -> Host:
        return np.asarray(self._kernels.download(job.routed.finish(self._kernels.concatenate(job.parts))))
