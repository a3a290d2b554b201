"""What a model keeps of its sequences between steps, and what a step tells it of them."""

from dataclasses import dataclass
from typing import NamedTuple

from expertd.models.rope import Rope
from expertd_kernels import BLOCK_TOKENS, Array, Batch, SlotBatch


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def window_blocks_for(window: int, chunk: int) -> int:
    """The most that a sequence holds in a step. It keeps the window of its last whole block, for reuse."""
    return blocks_for(window) + blocks_for(chunk + BLOCK_TOKENS - 1)


@dataclass(frozen=True)
class StateSizes:
    """In bytes, for each of the three kinds of state."""

    full: int = 0  # a token, in the layers that keep every token
    windowed: int = 0  # a token, in the layers that keep only the last `window`
    window: int = 0
    recurrent: int = 0  # a slot, which holds a sequence's state at one position

    def __add__(self, other: "StateSizes") -> "StateSizes":
        return StateSizes(
            self.full + other.full,
            self.windowed + other.windowed,
            max(self.window, other.window),
            self.recurrent + other.recurrent,
        )


class PoolSizes(NamedTuple):
    """How much there is of each kind of state."""

    blocks: int
    window_blocks: int = 0
    slots: int = 0


class BatchKey(NamedTuple):
    """Layers with the same key share their block table and their angles."""

    windowed: bool
    rope: Rope


class StepInputs(NamedTuple):
    tokens: Array  # int32 [T]
    batches: dict[BatchKey, Batch]
    slots: SlotBatch | None  # if the model has recurrent state
    lookups: dict[object, Array]  # the rows `[T, width]` that were read from each table on disk
