"""The gloo link. A share and its header travel as one message, a frame, and so does the reply.

When a pair fails, gloo wakes those who wait for a message that has not begun, and never those whose message
is under way. So a frame is sent by one of two protocols:

- Two-phase: its head goes first, and an empty trailer follows the frame. The other end waits for the trailer.
- Eager, if it is small and the link's calls have been quick: alone, since each message wakes two threads.
  Receives are posted many at a time, all into one buffer, which is safe because the ends take turns. The
  router's wait has a timeout, which ends the link as any failure does. A worker's has none, so at worst
  the thread of a lost link is stranded.

Nobody waits for a send: the other end's next message shows that it is over. Its handle is kept until then.
"""

import time
from collections import deque
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from expertd.links.base import HEADER_BYTES, KEPT_VIEWS, Endpoint, Executor, Header, LinkError
from expertd.links.process_groups import ROUTER, TWO_PHASE_TAG, WORKER, GlooPair
from expertd.links.store import RendezvousStore
from expertd.weights.experts import aligned
from expertd_kernels import AnyShare, Array, ExpertShape, Host, Share

EAGER_BYTES = 1 << 20  # each way
EAGER_TIMEOUT = timedelta(seconds=10)
# A new link starts two-phase, so a call that is merely slow costs one resend.
QUICK_CALLS, _QUICK_SECONDS = 256, 1.0
_HEAD_BYTES = aligned(HEADER_BYTES + 1)  # the header, a byte that is 1 for eager, and padding
_POSTED_AHEAD = 32
_TRAILER = torch.empty(0)


class _Frame(NamedTuple):
    request: torch.Tensor  # bytes, of which the next three are views
    request_header: memoryview
    x: Host
    pairs: Host
    reply: torch.Tensor  # and the next two
    reply_header: memoryview
    out: Host


def _sizes(rows: int, pairs: int, hidden_size: int, output_size: int) -> tuple[int, int]:
    return _HEAD_BYTES + 4 * rows * hidden_size + 8 * pairs, _HEAD_BYTES + 4 * pairs * output_size


def _lay_out(
    request: Host, reply: Host, rows: int, pairs: int, hidden_size: int, output_size: int
) -> _Frame | None:
    """Returns None if the frame does not fit."""
    request_bytes, reply_bytes = _sizes(rows, pairs, hidden_size, output_size)
    if request_bytes > len(request) or reply_bytes > len(reply):
        return None
    return _Frame(
        request=torch.from_numpy(request[:request_bytes]),
        request_header=request.data[:HEADER_BYTES],
        x=np.ndarray((rows, hidden_size), np.float32, request, _HEAD_BYTES),
        pairs=np.ndarray((2, pairs), np.int32, request, request_bytes - 8 * pairs),
        reply=torch.from_numpy(reply[:reply_bytes]),
        reply_header=reply.data[:HEADER_BYTES],
        out=np.ndarray((pairs, output_size), np.float32, reply, _HEAD_BYTES),
    )


def _two_phase_frame(header: Header, shape: ExpertShape) -> _Frame:
    counts = header.rows, header.pairs, shape.hidden_size, shape.output_size
    request, reply = (np.empty(size, np.uint8) for size in _sizes(*counts))
    request[:_HEAD_BYTES] = reply[:_HEAD_BYTES] = 0
    frame = _lay_out(request, reply, *counts)
    assert frame
    return frame


class _GlooEnd:
    def __init__(self, store: RendezvousStore, rank: int, host: str) -> None:
        self.pair = GlooPair(store, rank, host)
        store.on_close(self.pair.abort)
        request, reply = np.zeros(EAGER_BYTES, np.uint8), np.zeros(EAGER_BYTES, np.uint8)
        request[HEADER_BYTES] = 1
        self.request_head = request.data[:_HEAD_BYTES]
        self._eager = lru_cache(KEPT_VIEWS)(partial(_lay_out, request, reply))
        self._inbox = torch.from_numpy(reply if rank == ROUTER else request)
        self._posted: deque[Any] = deque()

    def eager_frame(self, header: Header, shape: ExpertShape) -> _Frame | None:
        return self._eager(header.rows, header.pairs, shape.hidden_size, shape.output_size)

    def expect(self) -> Any:
        """The receive for the next eager frame, or the head of a two-phase one."""
        if not self._posted:
            self._posted.extend(self.pair.receive(self._inbox) for _ in range(_POSTED_AHEAD))
        return self._posted.popleft()

    def expect_two_phase(self, frame: torch.Tensor) -> list[Any]:
        return [self.pair.receive(message, TWO_PHASE_TAG) for message in (frame, _TRAILER)]

    def send_two_phase(self, frame: torch.Tensor) -> list[Any]:
        return [self.pair.send(message, TWO_PHASE_TAG) for message in (frame, _TRAILER)]


class _PostedFrame(NamedTuple):
    frame: _Frame
    transfers: list[Any]  # the last is awaited
    eager: bool
    began: float | None  # if it counts towards the quick calls


class GlooLink:
    kind, on_host, deferred = "gloo", True, False

    def __init__(self, store: RendezvousStore, epoch: int, endpoint: Endpoint, host: str) -> None:
        self._kernels, self._shapes = endpoint.kernels, endpoint.shapes
        self._header = Header.before_first(epoch)
        self._call: _PostedFrame | None = None
        self._quick_calls = 0  # in a row
        try:
            self._end = _GlooEnd(store, ROUTER, host)
        except RuntimeError as error:
            raise LinkError(str(error)) from error

    def post(self, layer: int, share: AnyShare) -> None:
        end, shape, download = self._end, self._shapes[layer], self._kernels.download
        header = self._header = self._header.next(layer, share)
        small = end.eager_frame(header, shape)
        frame = small if small and self._quick_calls >= QUICK_CALLS else _two_phase_frame(header, shape)
        frame.request_header[:] = header.pack()
        frame.x[:], frame.pairs[:] = download(share.x), download(share.pairs)
        try:
            if frame is small:
                transfers = [end.pair.send(frame.request), end.expect()]
            else:
                transfers = [end.pair.send(frame.request[:_HEAD_BYTES]), *end.send_two_phase(frame.request)]
                transfers += end.expect_two_phase(frame.reply)
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        counts = small and frame.pairs[1, 0] >= 0  # a probe needs no expert, and proves nothing
        self._call = _PostedFrame(frame, transfers, frame is small, time.monotonic() if counts else None)

    def collect(self) -> Array:
        call, self._call = self._call, None
        if not call:
            raise LinkError("the share was not sent")
        try:
            if call.eager:
                call.transfers[-1].wait(EAGER_TIMEOUT)
            else:
                self._end.pair.finish(call.transfers[-1:])
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        if call.began is not None:
            self._quick_calls = self._quick_calls + 1 if time.monotonic() < call.began + _QUICK_SECONDS else 0
        self._header.check_reply(bytes(call.frame.reply_header))
        return self._kernels.upload(call.frame.out)

    def abort(self) -> None:
        self._end.pair.abort()


def serve(store: RendezvousStore, epoch: int, executor: Executor, host: str) -> None:
    """Runs the worker's end. It ends by raising."""
    end, header = _GlooEnd(store, WORKER, host), Header.before_first(epoch)
    sends: list[Any] = []
    while True:
        end.pair.finish([end.expect()])
        sends.clear()
        data, eager = bytes(end.request_head[:HEADER_BYTES]), end.request_head[HEADER_BYTES]
        header = header.read_next(data, executor.shapes)
        shape = executor.shapes[header.layer]
        if not (frame := end.eager_frame(header, shape) if eager else _two_phase_frame(header, shape)):
            raise LinkError(f"{header} is too large for the eager protocol")
        if not eager:
            receives = end.expect_two_phase(frame.request)
            end.pair.finish(receives[-1:])
        executor.compute(header.layer, Share(executor.kernels.upload(frame.x), frame.pairs), frame.out)
        frame.reply_header[:] = data
        sends += [end.pair.send(frame.reply)] if eager else end.send_two_phase(frame.reply)
