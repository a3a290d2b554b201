"""Serves single layers. Requests are gated one by one, and only their rows share calls to the experts."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from expertd.layers.layer import LayerRequest, MoeLayer, Routed
from expertd.models.single_layers import CALL_PAIRS
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.dispatch.failover import Failover
from expertd.runtime.errors import DeviceFailed, Unavailable, WorkerLost
from expertd_kernels import Array, Host

_MAX_GATED_VALUES = 1 << 26  # beyond which further requests wait for their gate


@dataclass(eq=False)
class _Job:
    layer: int
    routed: Routed
    wanted: Callable[[], bool]
    failover: Failover  # its own, since other jobs' calls come between its attempts
    parts: list[Array] = field(default_factory=list)
    sent: int = 0  # rows
    arrived: float = field(default_factory=time.monotonic)
    done: Future[None] = field(default_factory=Future)


class LayerBatcher:
    is_warm = True

    def __init__(self, dispatcher: Dispatcher, wake: Callable[[], None]) -> None:
        self.calls = self.open = 0
        self._dispatcher, self._kernels, self._wake = dispatcher, dispatcher.kernels, wake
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
            self._queue.append(job := _Job(layer.index, routed, wanted, Failover(self._dispatcher)))
            self._wake()
            job.done.result()
            return self._gating.submit(self._finish, job).result()
        finally:
            with self._changed:
                self.open -= 1
                self._held -= size
                self._changed.notify_all()

    def step(self) -> None:
        """Makes one call, for the layer of the oldest request."""
        if not (pieces := self._schedule()):
            return
        try:
            call = self._prepare(pieces)
            with pieces[0][0].failover.attempt() as experts:
                y = experts.submit(*call).result()
        except WorkerLost:
            for job, _ in pieces:  # nothing was committed, so the same rows get another turn
                self._queue.remove(job)
                self._queue.append(job)
        except DeviceFailed:
            raise
        except Exception as error:
            for job, _ in pieces:
                self._fail(job, error)
        else:
            self._commit(pieces, y)

    def expire(self, arrived_by: float, reason: str) -> None:
        for job in [job for job in list(self._queue) if job.arrived <= arrived_by or not job.wanted()]:
            self._fail(job, Unavailable(reason))

    def _schedule(self) -> list[tuple[_Job, slice]]:
        pieces: list[tuple[_Job, slice]] = []
        room = CALL_PAIRS
        for job in list(self._queue):
            first = pieces[0][0] if pieces else job
            choices = job.routed.ids.shape[1]
            if not job.wanted():
                self._fail(job, Unavailable("its caller has left"))
            elif (job.layer, choices) == (first.layer, first.routed.ids.shape[1]) and room > 0:
                count = min(len(job.routed.x) - job.sent, max(room // choices, 1))
                pieces.append((job, slice(job.sent, job.sent + count)))
                room -= count * choices
        return pieces

    def _prepare(self, pieces: list[tuple[_Job, slice]]) -> tuple[int, Array, Array, Array]:
        parts = [(job.routed.x[rows], job.routed.ids[rows], job.routed.weights[rows]) for job, rows in pieces]
        x, ids, weights = map(self._kernels.concatenate, zip(*parts, strict=True))
        return pieces[0][0].layer, x, ids, weights

    def _commit(self, pieces: list[tuple[_Job, slice]], y: Array) -> None:
        self.calls += 1
        end = 0
        for job, rows in pieces:
            start, end = end, end + rows.stop - rows.start
            job.parts.append(y[start:end])
            job.sent = rows.stop
            self._queue.remove(job)
            if job.sent == len(job.routed.x):
                job.done.set_result(None)
            else:
                self._queue.append(job)  # at the back, so that a large request holds no other up

    def _fail(self, job: _Job, error: Exception) -> None:
        self._queue.remove(job)
        job.done.set_exception(error)

    def _finish(self, job: _Job) -> Host:
        return np.asarray(self._kernels.download(job.routed.finish(self._kernels.concatenate(job.parts))))
