"""An expert's bytes as a router sends them: its tensors as served, one after another, each aligned."""

from collections.abc import Iterator

from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertRegions, aligned
from expertd.weights.quantized_cache import quantized
from expertd.weights.regions import Region
from expertd_kernels import Format, Host

PIECE_BYTES = 1 << 20  # of the checkpoint, unless one row is longer


def read_pieces(checkpoint: Checkpoint, expert: ExpertRegions, format: Format | None) -> Iterator[bytes]:
    """`format` is that of --quantize, if any."""
    for region in expert.regions:
        size = 0
        for rows in _row_blocks(checkpoint, region):
            piece = (quantized(region.format.widen(rows), format) if format else rows).tobytes()
            size += len(piece)
            yield piece
        if padding := aligned(size) - size:
            yield bytes(padding)


def _row_blocks(checkpoint: Checkpoint, region: Region) -> Iterator[Host]:
    if len(region.shape) < 2:
        yield checkpoint.read(region)
        return
    height = region.shape[0]
    step = max(PIECE_BYTES * height // region.nbytes, 1)
    whole = None if region.is_contiguous else checkpoint.read(region)  # its rows cannot be read apart
    for first in range(0, height, step):
        count = min(step, height - first)
        yield checkpoint.read(region.rows(first, count)) if whole is None else whole[first : first + count]
