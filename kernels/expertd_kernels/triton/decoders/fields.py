"""Reads the fields of stored blocks. Tensors are `[rows, groups, values of a group]`."""

import triton
import triton.language as tl

DEPTH = tl.constexpr(128)  # the columns of a decoded tile: four small GGUF blocks, or half of a large one


@triton.jit
def load_as(at: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """As int32, or as float32 if it is floating. `at` must be a multiple of the type's size."""
    return tl.load(at.to(tl.pointer_type(DTYPE))).to(tl.float32 if DTYPE.is_floating() else tl.int32)


@triton.jit
def load_word(at: tl.tensor) -> tl.tensor:
    """32 bits from an address that is only even."""
    halves = at.to(tl.pointer_type(tl.uint16))
    return tl.load(halves).to(tl.int32) | tl.load(halves + 1).to(tl.int32) << 16


@triton.jit
def load_bytes(at: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.load(at + tl.arange(0, COUNT)[None, None, :]).to(tl.int32)


@triton.jit
def load_nibbles(at: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """The low halves of each group's bytes, and then their high halves."""
    both = tl.load(at + tl.arange(0, BYTES)[None, None, :]).to(tl.int32)
    halves = tl.permute(tl.join(both & 15, both >> 4), (0, 1, 3, 2))
    return tl.reshape(halves, (both.shape[0], both.shape[1], 2 * BYTES))


@triton.jit
def regroup(values: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A tile in groups of SIZE."""
    return tl.reshape(values, (values.shape[0], DEPTH // SIZE, SIZE))


@triton.jit
def from_half_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def small_blocks(row: tl.tensor, k: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The starts of a tile's four blocks of 32 values. Spare ones repeat the row's last."""
    index = k // 32 + tl.arange(0, 4)[None, :, None]
    if TYPE.columns % DEPTH.value != 0:
        index = tl.minimum(index, TYPE.columns // 32 - 1)
    return row + index * TYPE.block_bytes


@triton.jit
def large_block(row: tl.tensor, k: tl.tensor, TYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The start of a tile's block of 256 values, and which half of it the tile is."""
    return row + k // 256 * TYPE.block_bytes, k // DEPTH % 2
