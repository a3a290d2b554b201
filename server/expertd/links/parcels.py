"""The gloo link: a share is one message with its header, a parcel, and so is its reply.

When a pair fails, gloo wakes those who wait for a message that has not begun, and never those whose message
is under way. So a parcel goes in one of two ways:

- Sealed: its head goes first, and an empty message follows it, which is what the other end awaits.
- Express, if it is small and the link's calls have been quick: alone, since each message wakes two threads.
  Receives are posted many at a time, all into one buffer, which is safe because the ends take turns. The
  router's wait has a deadline, which ends the link as any failure does. A worker's has none, so at worst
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

from expertd.links.base import HEADER_BYTES, KEPT_VIEWS, Computer, Header, LinkError, Side
from expertd.links.groups import ROUTER, SEALED_TAG, WORKER, GlooPair
from expertd.links.mailbox import Mailbox
from expertd.models.experts import aligned
from expertd_kernels import Array, ExpertShape, Host, Share

EXPRESS_BYTES = 1 << 20  # each way
EXPRESS_DEADLINE = timedelta(seconds=10)
# A new link starts sealed, so a call that is merely slow costs one resend.
QUICK_CALLS, _QUICK_SECONDS = 256, 1.0
_HEAD_BYTES = aligned(HEADER_BYTES + 1)  # the header, a byte that is 1 for express, and padding
_POSTED_AHEAD = 32
_SEAL = torch.empty(0)


class _Parcel(NamedTuple):
    request: torch.Tensor  # bytes, of which the next three are views
    request_header: memoryview
    x: Host
    pairs: Host
    reply: torch.Tensor  # and the next two
    reply_header: memoryview
    out: Host


def _sizes(rows: int, pairs: int, width: int, out_width: int) -> tuple[int, int]:
    return _HEAD_BYTES + 4 * rows * width + 8 * pairs, _HEAD_BYTES + 4 * pairs * out_width


def _lay_out(request: Host, reply: Host, rows: int, pairs: int, width: int, out_width: int) -> _Parcel | None:
    """None if it does not fit."""
    request_bytes, reply_bytes = _sizes(rows, pairs, width, out_width)
    if request_bytes > len(request) or reply_bytes > len(reply):
        return None
    return _Parcel(
        request=torch.from_numpy(request[:request_bytes]),
        request_header=request.data[:HEADER_BYTES],
        x=np.ndarray((rows, width), np.float32, request, _HEAD_BYTES),
        pairs=np.ndarray((2, pairs), np.int32, request, request_bytes - 8 * pairs),
        reply=torch.from_numpy(reply[:reply_bytes]),
        reply_header=reply.data[:HEADER_BYTES],
        out=np.ndarray((pairs, out_width), np.float32, reply, _HEAD_BYTES),
    )


def _sealed_parcel(header: Header, shape: ExpertShape) -> _Parcel:
    counts = header.rows, header.pairs, shape.width, shape.out_width
    request, reply = (np.empty(size, np.uint8) for size in _sizes(*counts))
    request[:_HEAD_BYTES] = reply[:_HEAD_BYTES] = 0
    parcel = _lay_out(request, reply, *counts)
    assert parcel
    return parcel


class _End:
    def __init__(self, mailbox: Mailbox, rank: int, host: str) -> None:
        self.pair = GlooPair(mailbox, rank, host)
        mailbox.on_close(self.pair.abort)
        request, reply = np.zeros(EXPRESS_BYTES, np.uint8), np.zeros(EXPRESS_BYTES, np.uint8)
        request[HEADER_BYTES] = 1
        self.request_head = request.data[:_HEAD_BYTES]
        self._express = lru_cache(KEPT_VIEWS)(partial(_lay_out, request, reply))
        self._inbox = torch.from_numpy(reply if rank == ROUTER else request)
        self._posted: deque[Any] = deque()

    def express_parcel(self, header: Header, shape: ExpertShape) -> _Parcel | None:
        return self._express(header.rows, header.pairs, shape.width, shape.out_width)

    def expect(self) -> Any:
        """The receive for the next express parcel, or the head of a sealed one."""
        if not self._posted:
            self._posted.extend(self.pair.receive(self._inbox) for _ in range(_POSTED_AHEAD))
        return self._posted.popleft()

    def expect_sealed(self, parcel: torch.Tensor) -> list[Any]:
        return [self.pair.receive(message, SEALED_TAG) for message in (parcel, _SEAL)]

    def send_sealed(self, parcel: torch.Tensor) -> list[Any]:
        return [self.pair.send(message, SEALED_TAG) for message in (parcel, _SEAL)]


class _Call(NamedTuple):
    parcel: _Parcel
    transfers: list[Any]  # the last is awaited
    express: bool
    began: float | None  # if it counts towards the quick calls


class ParcelLink:
    kind, on_host, deferred = "gloo", True, False

    def __init__(self, mailbox: Mailbox, epoch: int, side: Side, host: str) -> None:
        self._kernels, self._shapes = side.kernels, side.shapes
        self._header = Header.before_first(epoch)
        self._call: _Call | None = None
        self._quick_calls = 0  # in a row
        try:
            self._end = _End(mailbox, ROUTER, host)
        except RuntimeError as error:
            raise LinkError(str(error)) from error

    def post(self, layer: int, share: Share) -> None:
        end, shape, download = self._end, self._shapes[layer], self._kernels.download
        header = self._header = self._header.next(layer, share)
        small = end.express_parcel(header, shape)
        parcel = small if small and self._quick_calls >= QUICK_CALLS else _sealed_parcel(header, shape)
        parcel.request_header[:], parcel.x[:], parcel.pairs[:] = header.pack(), *map(download, share)
        try:
            if parcel is small:
                transfers = [end.pair.send(parcel.request), end.expect()]
            else:
                transfers = [end.pair.send(parcel.request[:_HEAD_BYTES]), *end.send_sealed(parcel.request)]
                transfers += end.expect_sealed(parcel.reply)
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        counts = small and parcel.pairs[1, 0] >= 0  # a probe needs no expert, and proves nothing
        self._call = _Call(parcel, transfers, parcel is small, time.monotonic() if counts else None)

    def collect(self) -> Array:
        call, self._call = self._call, None
        if not call:
            raise LinkError("the share was not sent")
        try:
            if call.express:
                call.transfers[-1].wait(EXPRESS_DEADLINE)
            else:
                self._end.pair.finish(call.transfers[-1:])
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        if call.began is not None:
            self._quick_calls = self._quick_calls + 1 if time.monotonic() < call.began + _QUICK_SECONDS else 0
        self._header.check_reply(bytes(call.parcel.reply_header))
        return self._kernels.upload(call.parcel.out)

    def abort(self) -> None:
        self._end.pair.abort()


def serve(mailbox: Mailbox, epoch: int, computer: Computer, host: str) -> None:
    """The worker's end. It ends by raising."""
    end, header = _End(mailbox, WORKER, host), Header.before_first(epoch)
    sends: list[Any] = []
    while True:
        end.pair.finish([end.expect()])
        sends.clear()
        data, express = bytes(end.request_head[:HEADER_BYTES]), end.request_head[HEADER_BYTES]
        header = header.read_next(data, computer.shapes)
        shape = computer.shapes[header.layer]
        if not (parcel := end.express_parcel(header, shape) if express else _sealed_parcel(header, shape)):
            raise LinkError(f"{header} is too large to go express")
        if not express:
            receives = end.expect_sealed(parcel.request)
            end.pair.finish(receives[-1:])
        computer.compute(header.layer, Share(computer.kernels.upload(parcel.x), parcel.pairs), parcel.out)
        parcel.reply_header[:] = data
        sends += [end.pair.send(parcel.reply)] if express else end.send_sealed(parcel.reply)
