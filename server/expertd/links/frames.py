"""How a call lies in the host's memory, for every link that carries it there.

The request is `x[R, D]`, `pairs[2, P]`, `tokens[P]` and `weights[P]`. The reply is up to P terms, as a rule
one for each row. `expertd_kernels.fixed_point` describes terms, and narrow rows.

With a released version at the other end, the request stops after the pairs. The reply is then a float32 row
for each pair, and the router makes the terms.
"""

from typing import NamedTuple, Self

import numpy as np

from expertd.links.base import Endpoint, Executor, Header, Version
from expertd_kernels import ExpertShape, Host, Share, WeightedShare
from expertd_kernels.fixed_point import TERM_HEAD, FixedPoint, fixed_point_for


class FrameLayout(NamedTuple):
    version: int
    rows: int
    pairs: int
    hidden_size: int
    output_size: int

    @classmethod
    def of(cls, header: Header, shape: ExpertShape) -> Self:
        return cls(header.version, header.rows, header.pairs, shape.hidden_size, shape.output_size)

    @property
    def request_bytes(self) -> int:
        return self._x_bytes + self.pairs * (8 if self.version == Version.PAIRS else 16)

    @property
    def reply_row_bytes(self) -> int:
        return 4 * (self.output_size + (0 if self.version == Version.PAIRS else TERM_HEAD))

    @property
    def _x_bytes(self) -> int:
        if self.version == Version.NARROW_SUMS:
            return 4 * -(-self.rows * (1 + self.hidden_size) // 2)
        return 4 * self.rows * self.hidden_size

    def views(self, request: Host, reply: Host) -> "Frame | None":
        """Takes bytes, and returns None if they are too few."""
        version, rows, pairs, hidden_size, _ = self
        if self.request_bytes > len(request) or pairs * self.reply_row_bytes > len(reply):
            return None
        ids = request[self._x_bytes : self.request_bytes].view(np.int32).reshape(-1, pairs)
        out = reply[: pairs * self.reply_row_bytes].view(np.int32).reshape(pairs, -1)
        if version == Version.NARROW_SUMS:
            x: Host = np.ndarray((rows, 1 + hidden_size), np.int16, request)
        else:
            x = np.ndarray((rows, hidden_size), np.float32, request)
        if version == Version.PAIRS:
            return Frame(x, ids, ids[:0], ids[:0], out.view(np.float32))
        return Frame(x, ids[:2], ids[2], ids[3].view(np.float32), out)


class Frame(NamedTuple):
    x: Host
    pairs: Host
    tokens: Host
    weights: Host
    out: Host


def narrowed(fixed: FixedPoint, x: Host) -> Host:
    """What a worker would see of these rows, had they crossed a link."""
    fixed.narrow(x, narrow := np.empty((len(x), 1 + x.shape[1]), np.int16))
    return fixed.widen(narrow)


def terms_of(fixed: FixedPoint, y: Host, share: WeightedShare) -> Host:
    out = np.empty((len(y), TERM_HEAD + y.shape[1]), np.int32)
    return out[: fixed.fold(y, share.tokens, share.weights, out)]


class RouterFrames:
    """Writes one link's requests, and reads their replies."""

    def __init__(self, endpoint: Endpoint, epoch: int, *, sums: bool) -> None:
        """`sums` is whether the worker can sum."""
        self.header = Header.before_first(epoch)
        self._download, self._shapes = endpoint.kernels.download, endpoint.shapes
        self._fixed = fixed_point_for(endpoint.kernels)
        self._versions = (Version.SUMS, Version.NARROW_SUMS) if sums else (Version.PAIRS, Version.PAIRS)

    def next(self, layer: int, share: WeightedShare, narrow: bool) -> FrameLayout:
        self.header = self.header.next(layer, share, self._versions[narrow])
        return FrameLayout.of(self.header, self._shapes[layer])

    def write(self, frame: Frame, share: WeightedShare, narrow: bool) -> None:
        x, version = self._download(share.x), self.header.version
        if version == Version.NARROW_SUMS:
            self._fixed.narrow(x, frame.x)
        else:
            frame.x[:] = narrowed(self._fixed, x) if narrow else x
        frame.pairs[:] = share.pairs
        if version != Version.PAIRS:
            frame.tokens[:], frame.weights[:] = share.tokens, share.weights

    def read(self, frame: Frame, share: WeightedShare, reply_header: bytes) -> Host:
        out = frame.out[: self.header.read_reply(reply_header)]
        return terms_of(self._fixed, out, share) if self.header.version == Version.PAIRS else out


def answer(executor: Executor, fixed: FixedPoint, header: Header, frame: Frame) -> Header:
    """A worker's part. It fills the frame's reply, and returns the header for that."""
    kernels = executor.kernels
    x = fixed.widen(frame.x) if header.version == Version.NARROW_SUMS else frame.x
    share = Share(kernels.upload(x), frame.pairs)
    if header.version == Version.PAIRS:
        executor.compute(header.layer, share, frame.out)
        return header
    y = kernels.download(executor.compute(header.layer, share))
    return header.reply(fixed.fold(y, frame.tokens, frame.weights, frame.out))
