"""A decode step, padded to a shape that has a graph."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from expertd.links.steps import StepOrder
from expertd.models.moe import Experts
from expertd.models.state import PoolSizes, blocks_for
from expertd.router.engine.buffers import GatheredInputs
from expertd.router.engine.routed_experts import RouteRecorder
from expertd.router.engine.sequence import Chunk, EngineRequest, Sequence
from expertd.router.engine.step import StepLimits
from expertd_kernels import Array
from expertd_kernels.on_device import Graph

BATCH_SIZES = 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256
TABLE_WIDTHS = 128, 1024, 8192, 65536  # in blocks


class StepShape(NamedTuple):
    size: int  # rows
    width: int  # of the block tables


class StepShapes:
    def __init__(self, limits: StepLimits) -> None:
        self.sizes = sorted({min(size, limits.sequences, limits.tokens) for size in BATCH_SIZES})
        self._widths = sorted({min(width, blocks_for(limits.context)) for width in TABLE_WIDTHS})

    def __iter__(self) -> Iterator[StepShape]:
        """From the smallest to the largest."""
        return (StepShape(size, width) for size in self.sizes for width in self._widths)

    def holding(self, chunks: list[Chunk]) -> StepShape | None:
        blocks = max(len(chunk.sequence.blocks) for chunk in chunks)
        return next((shape for shape in self if shape.size >= len(chunks) and shape.width >= blocks), None)


def padding(pools: PoolSizes, token: int) -> Chunk:
    """A row that reads no state. It writes only to the spare block that follows each pool's own."""
    sequence = Sequence(EngineRequest([token], max_tokens=1))
    sequence.blocks, sequence.window_blocks = [pools.blocks], [pools.window_blocks]
    return Chunk(sequence, 0, 1)


class PaddedStep(NamedTuple):
    shape: StepShape
    rows: int  # that are not padding
    inputs: GatheredInputs


class Drawn(NamedTuple):
    """What a step leaves on the device, besides its logits."""

    tokens: Array
    routes: RouteRecorder


class ExpertPath(Experts, Protocol):
    """How a padded step reaches its experts."""

    def running(self, order: StepOrder) -> AbstractContextManager[None]:
        """Encloses one eager run or replay, up to its wait for the device."""

    def capturing(self, graph: Graph) -> AbstractContextManager[None]:
        """Encloses the calls that are captured in that graph."""
