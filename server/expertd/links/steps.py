"""The exchange of a decode step between GPUs. Its shape is fixed, so no host waits within it.

One order announces the step. Then, for each layer in turn, every worker gets the same frame of rows, ids and
weights. It computes the pairs of the experts that the order gave it, and returns one float32 sum a row.
"""

import itertools
import struct
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from expertd.links.base import Executor, Header, LinkError
from expertd_kernels import Array, ExpertShape, ExpertTable, Format, Host, Kernels
from expertd_kernels.on_device import DeviceKernels, PairMask, RowFrame, frame_parts

STEPS_OFFERED = "steps offered"  # a key of the store, which released routers do not put
_LAYOUT = struct.Struct("<I??")  # the header has the sizes


class StepOrder(NamedTuple):
    size: int  # the rows of each frame
    rows: int  # those of them that are not padding
    top_k: int
    replay: bool  # whether graphs are to be used
    trial: bool = False  # it is one of two runs, replayed and then eager, whose results must be equal

    def pack(self, owned: Host) -> bytes:
        return _LAYOUT.pack(self.rows, self.replay, self.trial) + np.packbits(owned).tobytes()

    @classmethod
    def unpack(cls, header: Header, data: bytes, experts: int) -> tuple[Self, Host]:
        """Also gives bool `owned[experts]`."""
        rows, replay, trial = _LAYOUT.unpack_from(data)
        order = cls(header.rows, rows, header.pairs // header.rows, replay, trial)
        if order.rows > order.size:
            raise LinkError(f"{order} has more rows than its frames")
        return order, np.unpackbits(np.frombuffer(data, np.uint8, offset=_LAYOUT.size), count=experts) > 0


def order_bytes(experts: int) -> int:
    return _LAYOUT.size + -(-experts // 8)


@runtime_checkable
class StepLink(Protocol):
    """The router's end of a link that can carry whole steps. No method waits. All raise `LinkError`."""

    row_formats: Sequence[Format]  # each layer's, or none if the worker is too old for steps

    def order(self, order: StepOrder, owned: Host) -> None: ...

    def post_frame(self, frame: Array, sums: Array) -> None:
        """Sends one layer's frame, and has the reply put in `sums`."""

    def join(self) -> None:
        """Work that is launched after this sees that reply."""


class StepExecutor(Executor, Protocol):
    @property
    def tables(self) -> Sequence[ExpertTable]: ...

    def holding(self, owned: Host) -> AbstractContextManager[Sequence[ExpertTable] | None]:
        """Gives each layer's table if the experts in bool `owned[N]` are all resident, and keeps them so."""


class OwnerMasks:
    """One worker's `PairMask` for each layer. They never move, so a graph follows a new placement."""

    def __init__(self, kernels: Kernels, shapes: Sequence[ExpertShape]) -> None:
        self._kernels, self._counts = kernels, [shape.experts for shape in shapes]
        self._starts = list(itertools.accumulate((n + -n % 4 for n in self._counts), initial=0))  # aligned
        self._owned = kernels.upload(np.zeros(self._starts[-1], np.int32))
        self._rows = kernels.upload(np.zeros(1, np.int32))
        self._owned_now, self._rows_now = b"", 0
        spans = zip(self._starts, self._counts, strict=False)
        self.of_layer = [PairMask(self._owned[start : start + count], self._rows) for start, count in spans]

    def update(self, owned: Host, rows: int) -> None:
        """Uploads only what has changed."""
        if owned.tobytes() != self._owned_now:
            padded = np.zeros(self._starts[-1], np.int32)
            for start, layer in zip(self._starts, np.split(owned, np.cumsum(self._counts)), strict=False):
                padded[start : start + len(layer)] = layer
            self._owned[:], self._owned_now = self._kernels.upload(padded), owned.tobytes()
        if rows != self._rows_now:
            self._rows[:], self._rows_now = self._kernels.upload(np.array([rows], np.int32)), rows


class StepMemory:
    """Room for one frame and its sums. Every layer uses the same, since each waits for the one before."""

    def __init__(
        self, kernels: DeviceKernels, shapes: Sequence[ExpertShape], size: int, top_k: int, workers: int = 1
    ) -> None:
        """Steps may have up to `size` rows."""
        self._kernels, self._shapes, self._top_k, self._workers = kernels, shapes, top_k, workers
        widest = max(shape.hidden_size for shape in shapes)
        self._frame = kernels.zeros(1, sum(frame_parts(size, widest, top_k, Format.FLOAT32)))
        self._sums = kernels.zeros(1, workers * size * max(shape.output_size for shape in shapes))

    def frame(self, layer: int, size: int, format: Format) -> RowFrame:
        return self._kernels.frame(self._frame, size, self._shapes[layer].hidden_size, self._top_k, format)

    def sums(self, layer: int, size: int) -> Array:
        """`[workers, size, O]`."""
        width = self._shapes[layer].output_size
        return self._sums[0, : self._workers * size * width].reshape((self._workers, size, width))
