"""A small share, or its reply, as one gloo message with its header. Each message costs several wake-ups."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch

from expertd.links.base import HEADER_BYTES, KEPT_VIEWS, Header
from expertd.models.experts import aligned
from expertd_kernels import ExpertShape, Host

PARCEL_BYTES = 1 << 20  # for both directions together
# A parcel starts with its header and then a byte that is 1, which tells it from a header alone.
_HEAD_BYTES = aligned(HEADER_BYTES + 1)


class Parcel(NamedTuple):
    """Views of one buffer."""

    request: torch.Tensor  # the head, `x` and `pairs`
    x: Host
    pairs: Host
    reply: torch.Tensor  # the head and `out`
    reply_header: memoryview
    out: Host


class Parcels:
    """One end's buffer."""

    def __init__(self) -> None:
        memory = np.zeros(PARCEL_BYTES, np.uint8)
        self.whole, self._bytes = torch.from_numpy(memory), memory.data
        self._views = lru_cache(KEPT_VIEWS)(partial(_views, memory))

    def of(self, header: Header, shape: ExpertShape) -> Parcel | None:
        """None for a share that is too large."""
        return self._views(header.rows, header.pairs, shape.width, shape.out_width)

    def address(self, header: Header) -> None:
        self._bytes[: HEADER_BYTES + 1] = header.pack() + b"\1"

    def open(self) -> tuple[bytes, bool]:
        """The header that `whole` has received, and whether it came in a parcel."""
        joined, self._bytes[HEADER_BYTES] = self._bytes[HEADER_BYTES], 0
        return bytes(self._bytes[:HEADER_BYTES]), bool(joined)


def _views(memory: Host, rows: int, pairs: int, width: int, out_width: int) -> Parcel | None:
    pairs_at = _HEAD_BYTES + 4 * rows * width
    reply_at = aligned(pairs_at + 8 * pairs)
    end = reply_at + _HEAD_BYTES + 4 * pairs * out_width
    if end > len(memory):
        return None
    return Parcel(
        request=torch.from_numpy(memory[:reply_at]),
        x=np.ndarray((rows, width), np.float32, memory, _HEAD_BYTES),
        pairs=np.ndarray((2, pairs), np.int32, memory, pairs_at),
        reply=torch.from_numpy(memory[reply_at:end]),
        reply_header=memory.data[reply_at : reply_at + HEADER_BYTES],
        out=np.ndarray((pairs, out_width), np.float32, memory, reply_at + _HEAD_BYTES),
    )
