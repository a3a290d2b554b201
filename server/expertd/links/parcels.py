"""The gloo link: a share is one message with its header, and so is its reply.

gloo announces each receive to the sender, and each message wakes two threads. So receives for small parcels
are posted many at a time, all into one buffer, which is safe because the two ends take turns. A large
parcel follows its header alone, on a tag of its own.

When a pair fails, gloo wakes those who wait for a message that has not begun, and never those whose message
is under way. So an empty message, the seal, follows a parcel, and only that is awaited. Nobody waits for a
send, which the other end's next message shows to be over. Small requests go unsealed to save time: at worst
that strands the thread of a link that is already lost.
"""

from collections import deque
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from expertd.links.base import HEADER_BYTES, KEPT_VIEWS, Computer, Header, LinkError, Side
from expertd.links.groups import DATA_TAG, LARGE_TAG, ROUTER, WORKER, GlooPair
from expertd.links.mailbox import Mailbox
from expertd.models.experts import aligned
from expertd_kernels import Array, ExpertShape, Host, Share

SMALL_BYTES = 1 << 20  # each way
_HEAD_BYTES = aligned(HEADER_BYTES)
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


class _End:
    """A transfer's handle is kept until it is known to be over, since gloo drops one that has none."""

    def __init__(self, mailbox: Mailbox, rank: int, host: str) -> None:
        self.pair = GlooPair(mailbox, rank, host)
        mailbox.on_close(self.pair.abort)
        request, reply = np.zeros(SMALL_BYTES, np.uint8), np.zeros(SMALL_BYTES, np.uint8)
        self._small = lru_cache(KEPT_VIEWS)(partial(_lay_out, request, reply))
        self.request_header = request.data[:HEADER_BYTES]
        self._inbox = [torch.from_numpy(reply), _SEAL] if rank == ROUTER else [torch.from_numpy(request)]
        self._posted: deque[list[Any]] = deque()

    def parcel(self, header: Header, shape: ExpertShape) -> tuple[_Parcel, int]:
        """With the tag that it takes."""
        counts = header.rows, header.pairs, shape.width, shape.out_width
        if small := self._small(*counts):
            return small, DATA_TAG
        request, reply = (np.empty(size, np.uint8) for size in _sizes(*counts))
        large = _lay_out(request, reply, *counts)
        assert large
        request[:_HEAD_BYTES] = reply[:_HEAD_BYTES] = 0
        return large, LARGE_TAG

    def expect_small(self) -> list[Any]:
        """The receives for the next small parcel, of which the last is to be awaited."""
        if not self._posted:
            self._posted.extend(list(map(self.pair.receive, self._inbox)) for _ in range(_POSTED_AHEAD))
        return self._posted.popleft()

    def expect_large(self, parcel: torch.Tensor) -> list[Any]:
        return [self.pair.receive(parcel, LARGE_TAG), self.pair.receive(_SEAL, LARGE_TAG)]

    def send_sealed(self, parcel: torch.Tensor, tag: int) -> list[Any]:
        return [self.pair.send(parcel, tag), self.pair.send(_SEAL, tag)]


class ParcelLink:
    kind, on_host, deferred = "gloo", True, False

    def __init__(self, mailbox: Mailbox, epoch: int, side: Side, host: str) -> None:
        self._kernels, self._shapes = side.kernels, side.shapes
        self._header = Header.before_first(epoch)
        self._open: list[tuple[_Parcel, list[Any]]] = []
        try:
            self._end = _End(mailbox, ROUTER, host)
        except RuntimeError as error:
            raise LinkError(str(error)) from error

    def post(self, layer: int, share: Share) -> None:
        header = self._header = self._header.next(layer, share)
        parcel, tag = self._end.parcel(header, self._shapes[layer])
        download, end = self._kernels.download, self._end
        parcel.request_header[:], parcel.x[:], parcel.pairs[:] = header.pack(), *map(download, share)
        try:
            if tag == DATA_TAG:
                transfers = [end.pair.send(parcel.request), *end.expect_small()]
            else:
                transfers = [end.pair.send(parcel.request[:HEADER_BYTES])]
                transfers += *end.send_sealed(parcel.request, tag), *end.expect_large(parcel.reply)
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        self._open = [(parcel, transfers)]

    def collect(self) -> Array:
        if not self._open:
            raise LinkError("the share was not sent")
        parcel, transfers = self._open.pop()
        try:
            self._end.pair.finish(transfers[-1:])
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        self._header.check_reply(bytes(parcel.reply_header))
        return self._kernels.upload(parcel.out)

    def abort(self) -> None:
        self._end.pair.abort()


def serve(mailbox: Mailbox, epoch: int, computer: Computer, host: str) -> None:
    """The worker's end. It ends by raising."""
    end, header = _End(mailbox, WORKER, host), Header.before_first(epoch)
    sends: list[Any] = []
    while True:
        end.pair.finish(end.expect_small())
        sends.clear()
        data = bytes(end.request_header)
        header = header.read_next(data, computer.shapes)
        parcel, tag = end.parcel(header, computer.shapes[header.layer])
        if tag == LARGE_TAG:
            receives = end.expect_large(parcel.request)
            end.pair.finish(receives[-1:])
        computer.compute(header.layer, Share(computer.kernels.upload(parcel.x), parcel.pairs), parcel.out)
        parcel.reply_header[:] = data
        sends += end.send_sealed(parcel.reply, tag)
