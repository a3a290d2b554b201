"""The tile sizes. Nothing is autotuned, so every kernel can be compiled before the first request."""

from typing import NamedTuple

import torch

from expertd_kernels.triton.decoders import DEPTH

_ROOMY_BYTES = 200 << 10  # sm_90 and sm_100 have 227 KiB of shared memory; sm_86 and sm_89 have 99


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
# Those of a quantised dense matrix, which is as one expert that gets every row.
DENSE_TILES = ExpertTile(16, 32, DEPTH.value, 4, 3), ExpertTile(64, 64, DEPTH.value, 8, 2)


def expert_tiles(
    dtype: torch.dtype, shared_memory: int, *, quantised: bool = False
) -> tuple[ExpertTile, ...]:
    """From the fewest rows to the most. Decode is bound by memory, so its tiles are narrow and deep."""
    if dtype is torch.float32:  # no tensor cores, so the registers bound a tile
        return ExpertTile(16, 64, 32, 4, 3), ExpertTile(64, 64, 16, 8, 3)
    if quantised:  # a tile is decoded in registers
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
