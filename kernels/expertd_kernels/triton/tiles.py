"""The tile sizes. Nothing is autotuned, so every kernel can be compiled before the first request."""

from typing import Literal, NamedTuple, TypeAlias

import torch

from expertd_kernels.triton.decoders import DEPTH

_ROOMY_BYTES = 200 << 10  # sm_90 and sm_100 have 227 KiB of shared memory; sm_86 and sm_89 have 99
DECODE_ROWS = 64  # up to so many rows, saving a launch is worth reading them in float32

# What stands between a tile of weights and the tensor cores.
Decoding: TypeAlias = Literal["none", "float8", "registers"]


class ExpertTile(NamedTuple):
    rows: int
    columns: int  # in a gated expert's first product, half of them are the gate's
    depth: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    splits: int  # how many programs share one sequence's keys


_DECODE, _BATCH = ExpertTile(16, 64, 128, 4, 4), ExpertTile(64, 128, 64, 4, 4)


def dense_tiles(dtype: torch.dtype, decoding: Decoding) -> tuple[ExpertTile, ...]:
    """A dense matrix is as one expert that gets every row."""
    if dtype is torch.float32:
        return (ExpertTile(16, 32, 32, 4, 3),)
    if decoding == "float8":
        return ExpertTile(16, 64, DEPTH.value, 4, 4), ExpertTile(64, 128, DEPTH.value, 8, 2)
    if decoding == "registers":
        return ExpertTile(16, 32, DEPTH.value, 4, 3), ExpertTile(64, 64, DEPTH.value, 8, 2)
    return ExpertTile(16, 32, 128, 4, 4), ExpertTile(64, 64, 64, 4, 3)


def expert_tiles(
    dtype: torch.dtype, shared_memory: int, decoding: Decoding = "none"
) -> tuple[ExpertTile, ...]:
    """From the fewest rows to the most. Decode is bound by memory, so its tiles are narrow and deep."""
    if dtype is torch.float32:  # no tensor cores, so the registers bound a tile
        return ExpertTile(16, 64, 32, 4, 3), ExpertTile(64, 64, 16, 8, 3)
    if decoding == "float8":  # from sm_90 on, an FP8 product takes 64 rows of a matrix at once
        return ExpertTile(16, 128, DEPTH.value, 4, 3), ExpertTile(64, 128, DEPTH.value, 8, 3)
    if decoding == "registers":
        return ExpertTile(16, 64, DEPTH.value, 4, 3), ExpertTile(64, 64, DEPTH.value, 8, 2)
    return (
        _DECODE,
        _BATCH,
        ExpertTile(128, 256, 64, 8, 4) if shared_memory >= _ROOMY_BYTES else ExpertTile(128, 128, 64, 8, 3),
    )


def expert_tile(tiles: tuple[ExpertTile, ...], pairs: int, experts: int) -> ExpertTile:
    """The smallest that holds an average expert's rows, so that its weights are read about once."""
    return next((tile for tile in tiles if pairs <= tile.rows * experts), tiles[-1])


def attention_tile(tokens: int, sequences: int, longest: int, row_bytes: int) -> AttentionTile:
    """`row_bytes` is the size of one key, padded to a power of two."""
    keys = max(16, min(64, 8192 // row_bytes))
    if tokens > 2 * sequences:
        return AttentionTile(64 if row_bytes <= 256 else 32 if row_bytes <= 1024 else 16, keys, 1)
    few_and_long = sequences <= 16 and longest > 512  # too few programs to fill the card
    return AttentionTile(16, keys, 16 if few_and_long else 1)
