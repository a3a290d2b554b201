"""What every kind of link has in common."""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import numpy as np

from expertd_kernels import AnyShare, Array, ExpertShape, Host, Kernels, WeightedShare

if TYPE_CHECKING:
    from expertd_kernels.cpu._native import WorkerEnd

SUMS_OFFERED = "sums offered"  # a key of the store, which released workers do not put
_LAYOUT = struct.Struct("<IQQIII")
HEADER_BYTES = _LAYOUT.size
# How many sizes of share an end keeps its views for. Making them takes longer than sending a small share.
KEPT_VIEWS = 256
EVERY_LAYER = 2**32 - 1  # in the header of a whole step
# A bound on what a header can make a worker allocate.
_MAX_VALUES = 1 << 31


class Version(IntEnum):
    """What follows a header."""

    PAIRS = 1  # as released: the reply has a row for each pair
    SUMS = 2  # the request has the pairs' weights too, and the reply has their sums
    NARROW_SUMS = 3  # the same, and the request's rows are narrow


_VERSIONS = frozenset(Version)


class DeviceRows(NamedTuple):
    """A GPU's reply. Each row is to be added to its token's result, with its weight."""

    rows: Array
    tokens: Host
    weights: Host


class LinkError(Exception):
    """The link has failed, and is never used again."""


class Link(Protocol):
    """The router's end of a link. Each `post` is followed by one `collect`."""

    kind: str
    on_host: bool  # whether rows pass through the host's memory
    deferred: bool  # whether a reply may still be on its way to the device when `collect` returns

    def post(self, layer: int, share: WeightedShare, narrow: bool) -> None:
        """Sends the share without waiting for the worker. `narrow` rounds rows on the host to 16 bits."""

    def collect(self) -> Host | DeviceRows:
        """The worker's sums, which stay valid until the next `post`. On the host they are terms."""

    def abort(self) -> None:
        """Makes a waiting or a later call raise `LinkError`. Any thread may call it."""


class Endpoint(Protocol):
    """What either end knows: its own kernels, and each layer's sizes."""

    @property
    def kernels(self) -> Kernels: ...

    @property
    def shapes(self) -> Sequence[ExpertShape]: ...


class NativeEnds(Protocol):
    def end(self, socket: int, epoch: int) -> "WorkerEnd": ...


class Executor(Endpoint, Protocol):
    """Computes each share that a worker's end receives."""

    @property
    def native(self) -> NativeEnds | None:
        """With the CPU kernels, a link may leave calls whose experts are resident to a native loop."""

    @property
    def wants_every_call(self) -> bool:
        """While it does, none is left to such a loop."""

    def compute(self, layer: int, share: AnyShare, out: Host | None = None) -> Array: ...


class Header(NamedTuple):
    """Precedes each share. The worker sends it back before the reply, with that one's rows as `pairs`."""

    version: int
    epoch: int  # names the link
    call: int
    layer: int
    rows: int
    pairs: int

    @classmethod
    def before_first(cls, epoch: int) -> Self:
        return cls(Version.PAIRS, epoch, 0, 0, 0, 0)

    def next(self, layer: int, share: WeightedShare, version: Version) -> "Header":
        return Header(version, self.epoch, self.call + 1, layer, len(share.x), len(share.tokens))

    def reply(self, rows: int) -> "Header":
        return Header(*self[:-1], rows)

    def next_step(self, rows: int, top_k: int) -> "Header":
        return Header(Version.PAIRS, self.epoch, self.call + 1, EVERY_LAYER, rows, rows * top_k)

    def pack(self) -> bytes:
        return _LAYOUT.pack(*self)

    def read_next(self, data: bytes, shapes: Sequence[ExpertShape], *, steps: bool = False) -> "Header":
        """The header in `data`, which must follow this one and have sizes that make sense."""
        if len(data) != HEADER_BYTES:
            raise LinkError(f"a header has {len(data)} bytes" if data else "the router closed the link")
        header = Header(*_LAYOUT.unpack(data))
        if header.version not in _VERSIONS or header[1:3] != (self.epoch, self.call + 1):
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

    def read_reply(self, data: bytes) -> int:
        """The rows of the reply that `data` heads."""
        rows = int.from_bytes(data[-4:], "little")
        if data[:-4] != self.pack()[:-4] or not 1 <= rows <= self.pairs:
            raise wrong_reply(data)
        return rows


def wrong_reply(header: bytes) -> LinkError:
    return LinkError("the worker answered another call" if header else "the worker closed the link")


def by_token(tokens: Host, values: Host, shape: tuple[int, ...], fill: int) -> Host:
    """A table with each token's values at the start of its row."""
    order = np.argsort(tokens, kind="stable")
    rows = tokens[order]
    table = np.full(shape, fill, values.dtype)
    table[rows, np.arange(len(rows)) - rows.searchsorted(rows)] = values[order]
    return table


def sum_on_device(kernels: Kernels, parts: Sequence[DeviceRows], shape: tuple[int, ...], width: int) -> Array:
    """`[T, width]`, where `shape` is T and the most rows that a token may have."""
    tokens = np.concatenate([part.tokens for part in parts])
    slots = by_token(tokens, np.arange(len(tokens), dtype=np.int32), shape, -1)
    weights = by_token(tokens, np.concatenate([part.weights for part in parts]), shape, 0)
    return kernels.combine(
        [part.rows for part in parts], kernels.upload(slots), kernels.upload(weights), width
    )
