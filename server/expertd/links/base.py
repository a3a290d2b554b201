"""What every kind of link has in common."""

import struct
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from expertd_kernels import AnyShare, Array, ExpertShape, Host, Kernels

VERSION = 1
_LAYOUT = struct.Struct("<IQQIII")
HEADER_BYTES = _LAYOUT.size
# How many sizes of share an end keeps its views for. Making them takes longer than sending a small share.
KEPT_VIEWS = 256
EVERY_LAYER = 2**32 - 1  # in the header of a whole step
# A bound on what a header can make a worker allocate.
_MAX_VALUES = 1 << 31


class LinkError(Exception):
    """The link has failed, and is never used again."""


class Link(Protocol):
    """The router's end of a link. Each `post` is followed by one `collect`."""

    kind: str
    on_host: bool  # whether rows pass through the host's memory
    deferred: bool  # whether a reply may still be on its way to the device when `collect` returns

    def post(self, layer: int, share: AnyShare) -> None:
        """Sends the share without waiting for the worker."""

    def collect(self) -> Array:
        """The worker's `[P, O]`, which stays valid until the next `post`."""

    def abort(self) -> None:
        """Makes a waiting or a later call raise `LinkError`. Any thread may call it."""


class Endpoint(Protocol):
    """What either end knows: its own kernels, and each layer's sizes."""

    @property
    def kernels(self) -> Kernels: ...

    @property
    def shapes(self) -> Sequence[ExpertShape]: ...


class Executor(Endpoint, Protocol):
    """Computes each share that a worker's end receives."""

    def compute(self, layer: int, share: AnyShare, out: Host | None = None) -> Array: ...


class Header(NamedTuple):
    """Precedes each share. The worker sends it back before the reply."""

    version: int
    epoch: int  # names the link
    call: int
    layer: int
    rows: int
    pairs: int

    @classmethod
    def before_first(cls, epoch: int) -> Self:
        return cls(VERSION, epoch, 0, 0, 0, 0)

    def next(self, layer: int, share: AnyShare) -> "Header":
        return Header(VERSION, self.epoch, self.call + 1, layer, len(share.x), share.pairs.shape[1])

    def next_step(self, rows: int, top_k: int) -> "Header":
        return Header(VERSION, self.epoch, self.call + 1, EVERY_LAYER, rows, rows * top_k)

    def pack(self) -> bytes:
        return _LAYOUT.pack(*self)

    def read_next(self, data: bytes, shapes: Sequence[ExpertShape], *, steps: bool = False) -> "Header":
        """The header in `data`, which must follow this one and have sizes that make sense."""
        if len(data) != HEADER_BYTES:
            raise LinkError(f"a header has {len(data)} bytes" if data else "the router closed the link")
        header = Header(*_LAYOUT.unpack(data))
        if header[:3] != (VERSION, self.epoch, self.call + 1):
            raise LinkError(f"{header} cannot follow {self}")
        layer = 0 if steps and header.layer == EVERY_LAYER else header.layer
        if layer >= len(shapes):
            raise LinkError(f"there is no layer {layer}")
        shape = shapes[layer]
        if (
            not 1
            <= header.rows
            <= header.pairs
            <= _MAX_VALUES // max(shape.hidden_size, shape.intermediate_size, shape.output_size)
        ):
            raise LinkError(f"cannot take {header.rows} rows in {header.pairs} pairs")
        return header

    def check_reply(self, data: bytes) -> None:
        if data != self.pack():
            raise LinkError("the worker answered another call" if data else "the worker closed the link")
