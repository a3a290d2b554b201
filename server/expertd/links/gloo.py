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
from collections.abc import Callable
from datetime import timedelta
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from expertd.links.base import HEADER_BYTES, KEPT_VIEWS, SUMS_OFFERED, Endpoint, Executor, Header, LinkError
from expertd.links.frames import Frame, FrameLayout, RouterFrames, answer
from expertd.links.process_groups import ROUTER, TWO_PHASE_TAG, WORKER, GlooPair
from expertd.links.store import RendezvousStore
from expertd.weights.experts import aligned
from expertd_kernels import Host, WeightedShare
from expertd_kernels.fixed_point import fixed_point_for

EAGER_BYTES = 1 << 20  # each way
EAGER_TIMEOUT = timedelta(seconds=10)
# A new link starts two-phase, so a call that is merely slow costs one resend.
QUICK_CALLS, _QUICK_SECONDS = 256, 1.0
_HEAD_BYTES = aligned(HEADER_BYTES + 1)  # the header, a byte that is 1 for eager, and padding
_POSTED_AHEAD = 32
_TRAILER = torch.empty(0)


class _Messages(NamedTuple):
    """A frame, and the bytes that it lies in. Each message starts with a head."""

    frame: Frame
    request: torch.Tensor
    request_header: memoryview
    reply: torch.Tensor  # with room for the longest
    reply_header: memoryview
    reply_with: Callable[[int], torch.Tensor]  # takes its number of rows


def _lay_out(request: Host, reply: Host, layout: FrameLayout) -> _Messages | None:
    """Returns None if the frame does not fit."""
    if not (frame := layout.views(request[_HEAD_BYTES:], reply[_HEAD_BYTES:])):
        return None

    @cache
    def reply_with(rows: int) -> torch.Tensor:
        return torch.from_numpy(reply[: _HEAD_BYTES + rows * layout.reply_row_bytes])

    return _Messages(
        frame=frame,
        request=torch.from_numpy(request[: _HEAD_BYTES + layout.request_bytes]),
        request_header=request.data[:HEADER_BYTES],
        reply=reply_with(layout.pairs),
        reply_header=reply.data[:HEADER_BYTES],
        reply_with=reply_with,
    )


def _two_phase_messages(layout: FrameLayout) -> _Messages:
    sizes = layout.request_bytes, layout.pairs * layout.reply_row_bytes
    request, reply = (np.empty(_HEAD_BYTES + size, np.uint8) for size in sizes)
    request[:_HEAD_BYTES] = reply[:_HEAD_BYTES] = 0
    messages = _lay_out(request, reply, layout)
    assert messages
    return messages


class _GlooEnd:
    def __init__(self, store: RendezvousStore, rank: int, host: str) -> None:
        self.pair = GlooPair(store, rank, host)
        store.on_close(self.pair.abort)
        request, reply = np.zeros(EAGER_BYTES, np.uint8), np.zeros(EAGER_BYTES, np.uint8)
        request[HEADER_BYTES] = 1
        self.request_head = request.data[:_HEAD_BYTES]
        self.eager_messages = lru_cache(KEPT_VIEWS)(partial(_lay_out, request, reply))
        self._inbox = torch.from_numpy(reply if rank == ROUTER else request)
        self._posted: deque[Any] = deque()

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
    messages: _Messages
    share: WeightedShare
    transfers: list[Any]  # the last is awaited
    eager: bool
    began: float | None  # if it counts towards the quick calls


class GlooLink:
    kind, on_host, deferred = "gloo", True, False

    def __init__(self, store: RendezvousStore, epoch: int, endpoint: Endpoint, host: str) -> None:
        self._call: _PostedFrame | None = None
        self._quick_calls = 0  # in a row
        try:
            self._end = _GlooEnd(store, ROUTER, host)
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        self._frames = RouterFrames(endpoint, epoch, sums=store.has(SUMS_OFFERED))

    def post(self, layer: int, share: WeightedShare, narrow: bool) -> None:
        end, layout = self._end, self._frames.next(layer, share, narrow)
        # A probe needs no expert, and proves nothing. It is two-phase, so that new and old links time alike.
        small = end.eager_messages(layout) if share.pairs[1, 0] >= 0 else None
        messages = small if small and self._quick_calls >= QUICK_CALLS else _two_phase_messages(layout)
        messages.request_header[:] = self._frames.header.pack()
        self._frames.write(messages.frame, share, narrow)
        request, eager = messages.request, messages is small
        try:
            if eager:
                transfers = [end.pair.send(request), end.expect()]
            else:
                transfers = [end.pair.send(request[:_HEAD_BYTES]), *end.send_two_phase(request)]
                transfers += end.expect_two_phase(messages.reply)
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        self._call = _PostedFrame(messages, share, transfers, eager, time.monotonic() if small else None)

    def collect(self) -> Host:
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
        return self._frames.read(call.messages.frame, call.share, bytes(call.messages.reply_header))

    def abort(self) -> None:
        self._end.pair.abort()


def serve(store: RendezvousStore, epoch: int, executor: Executor, host: str) -> None:
    """Runs the worker's end. It ends by raising."""
    end, header = _GlooEnd(store, WORKER, host), Header.before_first(epoch)
    fixed, sends = fixed_point_for(executor.kernels), list[Any]()
    while True:
        end.pair.finish([end.expect()])
        sends.clear()
        data, eager = bytes(end.request_head[:HEADER_BYTES]), end.request_head[HEADER_BYTES]
        header = header.read_next(data, executor.shapes)
        layout = FrameLayout.of(header, executor.shapes[header.layer])
        if not (messages := end.eager_messages(layout) if eager else _two_phase_messages(layout)):
            raise LinkError(f"{header} is too large for the eager protocol")
        if not eager:
            receives = end.expect_two_phase(messages.request)
            end.pair.finish(receives[-1:])
        replied = answer(executor, fixed, header, messages.frame)
        messages.reply_header[:] = replied.pack()
        reply = messages.reply_with(replied.pairs)
        sends += [end.pair.send(reply)] if eager else end.send_two_phase(reply)
